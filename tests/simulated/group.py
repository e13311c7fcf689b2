"""A process group with ProcessGroupNCCL's rules of order and lifetime. gloo carries its bytes."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from .memory import enqueue, is_on_device, on_host, record_stream
from .observations import count, has_data, without_data
from .streams import Stream, current_device, current_stream

BACKEND = "simccl"


class Work(dist._Work):
    """Waiting orders the current stream after the call, and lets go of the call's tensors."""

    def __init__(self, device, event=None, kept=(), landing=None):
        super().__init__()
        self.device, self.event, self.kept, self._landing = device, event, kept, landing

    def wait(self, timeout=None):
        stream = current_stream(self.device)
        if self.event:
            stream.wait_event(self.event)
        if self._landing:
            enqueue(stream, [], [], self._landing)
        self.kept, self._landing = (), None
        return True

    def is_completed(self):
        return self.event is None or self.event.query()


def _as_bytes(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Group(dist.ProcessGroup):
    """It serves the device that is current when it is made, which stands for the rank's own GPU."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout) if has_data() else None
        self._store, self._name, self._unwaited = store, "", []
        self.device = current_device()
        self.stream = Stream()

    def getBackendName(self):
        return BACKEND

    def get_group_store(self):
        return self._store

    def _get_backend(self, device):
        return self

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _enqueue(self, name, reads, writes, work, is_async):
        for tensor in (*reads, *writes):
            if not is_on_device(tensor):
                raise RuntimeError(f"No backend type associated with device type {tensor.device}")
            if tensor.device.index != self.device:
                raise RuntimeError(
                    f"Duplicate GPU detected: rank {self.rank()} has device {self.device}, "
                    f"but a tensor is on {tensor.device}"
                )
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        count(backend_calls=Counter([name]))
        stream = current_stream(self.device)
        if is_async:
            self.stream.join(stream.record_event())
            stream = self.stream
        flat = ([on_host(t).view(-1) for t in side] for side in (reads, writes))
        enqueue(stream, reads, writes, partial(work, *flat))
        return stream.record_event()

    def _collective(self, name, reads, writes, work, options):
        """A blocking call runs on the current stream, and any other on the group's own."""
        is_async = options is None or options.asyncOp
        event = self._enqueue(name, reads, writes, work, is_async)
        if not is_async:
            return Work(self.device)
        # The tensors of a call that nobody waits for are kept until it has ended.
        self._unwaited = [old for old in self._unwaited if old.kept and not old.is_completed()]
        self._unwaited.append(Work(self.device, event, (reads, writes)))
        return self._unwaited[-1]

    def _message(self, name, reads, writes, peer):
        """gloo's message ends in `wait`, so that a batch may list its messages in any order."""
        posted = []

        def post(sent, received):
            tensor = _as_bytes(sent[0].clone() if sent else received[0])
            posted.append(getattr(self._gloo, name)([tensor], peer, 0))  # NCCL has no tags

        event = self._enqueue(name, reads, writes, post, is_async=True)
        for tensor in (*reads, *writes):
            record_stream(tensor, self.stream)
        return Work(self.device, event, (reads, writes), lambda: posted.pop().wait())

    def send(self, tensors, peer, tag):
        return self._message("send", tensors, [], peer)

    def recv(self, tensors, peer, tag):
        return self._message("recv", [], tensors, peer)

    def _gathered(self, flat):
        """Return every rank's tensor, one in each row."""
        rows = flat.new_empty(self.size() * flat.numel())
        self._gloo._allgather_base(_as_bytes(rows), _as_bytes(flat)).wait()
        return rows.view(self.size(), flat.numel())

    def _reduced(self, flat, op):
        total, is_average = flat.clone(), op == dist.ReduceOp.AVG
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if is_average else op
        self._gloo.allreduce([total], options).wait()
        return total / self.size() if is_average else total

    def _from_root(self, flat, root):
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._gloo.broadcast([_as_bytes(flat)], options).wait()
        return flat

    def allreduce(self, tensors, options):
        def work(reads, writes):
            writes[0].copy_(self._reduced(reads[0], options.reduceOp))

        return self._collective("all_reduce", tensors, tensors, work, options)

    def reduce(self, tensors, options):
        def work(reads, writes):
            total = self._reduced(reads[0], options.reduceOp)
            for target in writes:
                target.copy_(total)

        written = tensors if self.rank() == options.rootRank else []
        return self._collective("reduce", tensors, written, work, options)

    def broadcast(self, tensors, options):
        def work(reads, writes):
            self._from_root(reads[0], options.rootRank)

        written = [] if self.rank() == options.rootRank else tensors
        return self._collective("broadcast", tensors, written, work, options)

    def _gather(self, name, targets, source, options):
        def work(reads, writes):
            rows = self._gathered(reads[0])
            for target, part in zip(writes, rows.chunk(len(writes) or 1), strict=False):
                target.copy_(part.view(-1))

        return self._collective(name, [source], targets, work, options)

    def gather(self, targets, sources, options):
        return self._gather("gather", targets[0] if targets else [], sources[0], options)

    def allgather(self, targets, sources, options=None):
        return self._gather("all_gather", targets[0], sources[0], options)

    def all_gather_single(self, target, source, options):
        return self._gather("all_gather", [target], source, options)

    def scatter(self, targets, sources, options):
        def work(reads, writes):
            rows = torch.stack(reads) if reads else writes[0].repeat(self.size(), 1)
            writes[0].copy_(self._from_root(rows, options.rootRank)[self.rank()])

        return self._collective("scatter", sources[0] if sources else [], targets, work, options)

    def reduce_scatter_single(self, target, source, options):
        def work(reads, writes):
            total = self._reduced(reads[0], options.reduceOp)
            writes[0].copy_(total.view(self.size(), writes[0].numel())[self.rank()])

        return self._collective("reduce_scatter", [source], [target], work, options)

    def all_to_all_single(self, target, source, target_rows, source_rows, options):
        splits = [
            [count * tensor.shape[1:].numel() * tensor.itemsize for count in rows]
            for tensor, rows in ((target, target_rows), (source, source_rows))
        ]

        def work(reads, writes):
            sides = _as_bytes(writes[0]), _as_bytes(reads[0])
            self._gloo.alltoall_base(*sides, *splits, dist.AllToAllOptions()).wait()

        return self._collective("all_to_all", [source], [target], work, options)

    def barrier(self, opts=None):
        self._collective("barrier", [], [], lambda *_: self._gloo.barrier().wait(), None).wait()
        current_stream(self.device).synchronize()
        return Work(self.device)

    def _coalesced(self, call, targets, sources, options):
        works = [call(*pair, options) for pair in zip(targets, sources, strict=True)]
        return works[-1]

    def all_gather_single_coalesced(self, targets, sources, options):
        return self._coalesced(self.all_gather_single, targets, sources, options)

    def reduce_scatter_single_coalesced(self, targets, sources, options):
        return self._coalesced(self.reduce_scatter_single, targets, sources, options)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


@contextmanager
def as_one_rank(rank, size):
    """Be one rank of a world with no peers and no data. Ranks cannot check each other in it."""
    with without_data():
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()
