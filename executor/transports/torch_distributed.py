"""The transport on torch.distributed.

On gloo, steps run as messages. Every other backend is treated like NCCL, and uses collectives.
"""

import re
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...ir.errors import ShardplanError, brief
from .. import torch_private
from ..arrays.torch import TORCH, uploaded
from ..lowering.program import Collective
from ..lowering.selection import Capabilities
from .transport import (
    CHECK_TAG,
    NOT_A_MEMBER,
    MessagesFailed,
    Posting,
    Start,
    Transport,
    Wait,
)

# On gloo we use the upper half of the tags, and leave the lower to the caller.
_LOWEST_TAG = 2**30
_LITTLE_DATA = 2**19
_SENDS = itemgetter(2)
_TIMEOUT = re.compile("Timed out|Application timeout")
_ON_BOOLS = dict.fromkeys(("sum", "max"), dist.ReduceOp.MAX)
_ON_BOOLS |= dict.fromkeys(("product", "min"), dist.ReduceOp.MIN)
_HOST = torch.device("cpu")


class Axis(NamedTuple):
    """Disjoint process groups, such as those along one axis of a DeviceMesh.

    `groups` lists their members by rank in the whole group. `own` is the process group that this
    rank is in, if any, and its entry in `groups` is in group-rank order.
    """

    groups: Sequence[tuple[int, ...]]
    own: dist.ProcessGroup | None


class _Group:
    """A process group that this rank is in. It is held weakly, so that destroying it ends it."""

    def __init__(
        self, group: dist.ProcessGroup, members: Sequence[int], backend: str | None
    ) -> None:
        self._group, self.members, self.backend = weakref.ref(group), members, backend
        self.state = Transport.state_of(group)
        self.place = {rank: place for place, rank in enumerate(members)}

    def get(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise ShardplanError("The process group was destroyed during a run; wait for it first.")
        return group


class _Operation(dist.P2POp):
    """A P2POp that addresses its peer by group rank, so it works outside c10d's registry too."""

    def __init__(self, op: Any, tensor: Tensor, group: dist.ProcessGroup, group_peer: int) -> None:
        self.op, self.tensor, self.group, self.tag = op, tensor, group, 0
        self.peer = self.group_peer = group_peer


class TorchDistributed(Transport):
    """Moves the tensors of one device over a process group and the subgroups in `axes`.

    `axes_on_host` says that the subgroups support CPU tensors even if the whole group does not.
    """

    failures = (RuntimeError,)
    library = TORCH

    def __init__(
        self,
        group: dist.ProcessGroup,
        axes: Sequence[Axis] = (),
        device: torch.device | None = None,
        *,
        axes_on_host: bool = False,
    ) -> None:
        super().__init__(group)
        self.rank, self.size = group.rank(), group.size()
        self._backends = self.backends_of(group)
        self._axes = [
            (groups, None if subgroup is None else weakref.ref(subgroup))
            for groups, subgroup in axes
        ]
        self._checks_on_host = axes_on_host or "cpu" in self._backends
        self._by_device: dict[Any, TorchDistributed] = {}
        self.device = device or torch.device(next(iter(self._backends)))
        self._is_on_a_device = self.device.type != "cpu"
        whole = _Group(group, range(self.size), self._backends.get(self.device.type))
        self._groups, self.is_fake = {0: whole}, whole.backend == "fake"
        groups, ranges = [whole.members], [range(1)]
        native = set() if whole.backend in (None, "gloo") else {0}
        for members, subgroup in axes:
            ranges.append(range(len(groups), len(groups) + len(members)))
            groups += members
            backend = None if subgroup is None else self.backends_of(subgroup).get(self.device.type)
            # A mesh may have a fake group for an axis that it never communicates on.
            if subgroup is None or backend is None or (backend == "fake" and not self.is_fake):
                continue
            # gloo gains nothing from a subgroup, which would not have the whole group's timeout.
            if backend == whole.backend == "gloo":
                continue
            number = next(number for number in ranges[-1] if self.rank in groups[number])
            self._groups[number] = _Group(subgroup, groups[number], backend)
            # With no whole group to send on, a check needs even gloo's collectives.
            if backend != "gloo" or whole.backend is None:
                native.update(ranges[-1])
        names = [usable.backend for usable in self._groups.values() if usable.backend]
        if not names:
            raise self._unserved()
        self.name = names[0]
        if set(names) == {"gloo"}:
            self.capabilities = Capabilities(groups, ranges, native, kinds=frozenset())
            self.progress = "in a thread"
        else:
            # NCCL runs a group's calls in the order of posting, so none may be left for later.
            self.capabilities, self.progress = Capabilities(groups, ranges, native), "at once"

    @staticmethod
    def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
        """Return the name of the backend for each device type."""
        return torch_private.backend_names(group)

    def _unserved(self) -> ShardplanError:
        return ShardplanError(
            f"The tensor is on {self.device}, but the process group serves only "
            f"{' and '.join(self._backends)}; move the tensor, or pass another group."
        )

    @classmethod
    def resolve(cls, group: Any) -> Any:
        if group is None:
            return dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            return group
        nvmath = sys.modules.get("nvmath.distributed.process_group")
        if nvmath and isinstance(group, nvmath.TorchProcessGroup):
            # nvmath has no public accessor.
            return cls.resolve(group._torch_process_group)  # noqa: SLF001
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            return NOT_A_MEMBER
        return None

    def on(self, device: Any) -> "TorchDistributed":
        device = device or self._usual_device()
        if device not in self._by_device:
            axes = [
                Axis(groups, subgroup() if subgroup else None) for groups, subgroup in self._axes
            ]
            served = type(self)(self.group, axes, torch.device(device))
            served.calls = self.calls
            self._by_device[device] = served
        return self._by_device[device]

    def with_axes(self, axes: Sequence[Axis], on_host: bool = False) -> "TorchDistributed":
        """Return a transport for the same group that uses these subgroups."""
        return type(self)(self.group, axes, axes_on_host=on_host or self._checks_on_host)

    @cached_property
    def as_collectives(self) -> Capabilities:
        """The capabilities for functional collectives, which use collectives on every group."""
        groups, axes = self.capabilities.groups, [range(1)]
        for numbers, (_, reference) in zip(self.capabilities.axes[1:], self._axes, strict=True):
            group = reference() if reference else None
            if self.is_fake or group is None or "fake" not in self.backends_of(group).values():
                axes.append(numbers)
        return Capabilities(groups, axes, native=range(len(groups)))

    def process_group(self, number: int) -> dist.ProcessGroup:
        """Return this rank's process group with this index in the capabilities."""
        pairs = zip(self.capabilities.axes[1:], self._axes, strict=True)
        subgroup = next((subgroup for numbers, (_, subgroup) in pairs if number in numbers), None)
        return (subgroup and subgroup()) or self.group

    def names_of_groups(self) -> list[Any]:
        """Describe the groups as a JSON value, which `groups_named` turns back into groups."""
        axes = [(groups, subgroup and subgroup()) for groups, subgroup in self._axes]
        return [
            self.group.group_name,
            [(groups, subgroup and subgroup.group_name) for groups, subgroup in axes],
        ]

    @staticmethod
    def groups_named(names: Sequence[Any]) -> tuple[dist.ProcessGroup, list[Axis]]:
        whole, axes = names
        return torch_private.group_named(whole), [
            Axis(list(map(tuple, groups)), torch_private.group_named(name) if name else None)
            for groups, name in axes
        ]

    def is_like_nccl(self, device_type: str) -> bool:
        return device_type in self._devices_on_nccl

    @cached_property
    def _devices_on_nccl(self) -> set[str]:
        subgroups = (
            subgroup for _, reference in self._axes if reference and (subgroup := reference())
        )
        backends = (self._backends, *map(self.backends_of, subgroups))
        return {device for names in backends for device, name in names.items() if name != "gloo"}

    @property
    def group(self) -> dist.ProcessGroup:
        return self._groups[0].get()

    def _usual_device(self) -> torch.device:
        """Return the device for a rank that passes no tensor: the accelerator if there is one."""
        for kind, backend in self._backends.items():
            if kind != "cpu" and backend != "gloo":
                if bound := self.group.bound_device_id:
                    return bound
                # A backend may be registered for devices that this machine lacks.
                if "cpu" not in self._backends or torch.accelerator.is_available():
                    return torch.device(kind, torch.accelerator.current_device_index())
        return _HOST

    def for_checks(self) -> "TorchDistributed":
        """Return the host's transport if the groups have one, or else that of the device in use."""
        if self._checks_on_host:
            return self.on(_HOST)
        used = (
            used_on for used_on in reversed(self._by_device.values()) if used_on.device != _HOST
        )
        return next(used, None) or self.on(None)

    def _group(self, number: int) -> _Group:
        """Return the group with this index, or the whole group if that one cannot be used."""
        return self._groups.get(number) or self._groups[0]

    def connect(self, group: int, participants: Sequence[int]) -> None:
        """Run a tiny all_reduce before a group's first messages, as NCCL needs all to set up."""
        chosen = self._group(group)
        if chosen.backend is None:
            raise self._unserved()
        if chosen.backend == "gloo" or chosen.state.get(self.device.type):
            return
        if self._all_take_part(group, participants):
            token = torch.zeros(1, device=self.device)
            self.collective(Collective("all_reduce", group, None, None, "sum"), token, token)()
        elif (is_initialized := self._initialization_query(chosen)) and not is_initialized():
            raise ShardplanError(
                f"Only ranks {brief(list(participants))} of {self.size} take part, and "
                "NCCL has no communicator for the group yet; pass device_id= to "
                "init_process_group, or first run one collective on all ranks."
            )

    def surely_connects(self, group: int, participants: Sequence[int]) -> bool:
        chosen = self._group(group)
        if chosen.backend is None:
            return False
        # Whether the backend is initialized may differ between ranks, as a single send does it.
        is_lazy = self._initialization_query(chosen) and not chosen.get().bound_device_id
        return (
            not is_lazy
            or self.device.type in chosen.state
            or self._all_take_part(group, participants)
        )

    def _all_take_part(self, group: int, participants: Sequence[int]) -> bool:
        # The lowering chooses a subgroup only if all its members take part.
        return group in self._groups if group else len(participants) == self.size

    def _initialization_query(self, group: _Group) -> Callable[[], bool] | None:
        return torch_private.initialization_query(self.backend_object(group.get()))

    def backend_object(self, group: dist.ProcessGroup) -> Any:
        """Return the backend object that serves this transport's device in a group."""
        return torch_private.backend_of(group, self.device)

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Exchange keys in the group's store, and wait no longer than the group's timeout."""
        store = self.group.get_group_store()
        backend = torch_private.backend_of(self.group, torch.device(next(iter(self._backends))))
        patience = timedelta(seconds=seconds)
        timeout = torch_private.timeout_of(backend, patience)
        if store is None:
            return False
        try:
            store.set(f"shardplan/{name}/{self.rank}", "")
            store.wait([f"shardplan/{name}/{peer}" for peer in peers], min(timeout, patience))
        except RuntimeError:
            return False
        return True

    def post(self, group: int, messages: Posting, tag: int = CHECK_TAG) -> Wait:
        chosen = self._group(group)
        if chosen.backend == "gloo":
            return self._prepare_on_gloo(chosen, messages)(tag, False)
        if self._is_on_a_device:
            messages = [(p, uploaded(flat, self.device), sends) for p, flat, sends in messages]
        operation = partial(_Operation, group=chosen.get())
        operations: list[dist.P2POp] = [
            operation(
                dist.isend if sends else dist.irecv, _bytes(flat), group_peer=chosen.place[peer]
            )
            for peer, flat, sends in messages
        ]
        self.calls["batch_isend_irecv"] += 1
        return partial(_wait_for, dist.batch_isend_irecv(operations))

    def prepare_messages(self, group: int, messages: Posting) -> Start:
        if (chosen := self._group(group)).backend == "gloo":
            return self._prepare_on_gloo(chosen, messages)
        return super().prepare_messages(group, messages)

    def _prepare_on_gloo(self, chosen: _Group, messages: Posting) -> Callable[[int, bool], Wait]:
        if self.stages_through_host:
            return lambda tag, _: self._post_through_the_host(chosen, messages, tag)
        return self._host_messages(chosen, messages)

    def _host_messages(self, chosen: _Group, messages: Posting) -> Callable[[int, bool], Wait]:
        """Post one by one, since on gloo a batch is only a slower loop over the same calls."""
        # Receives go first, so that gloo's notices of them do not queue behind bulk data. With
        # little data, sending first measured up to twice as fast.
        if sum([flat.nbytes for _, flat, _ in messages]) <= _LITTLE_DATA:
            messages = sorted(messages, key=_SENDS, reverse=True)
        arguments = [([flat], chosen.place[peer], sends) for peer, flat, sends in messages]
        sent, calls = sum(map(_SENDS, messages)), self.calls

        def start(tag: int, blocks: bool) -> Wait:
            group, tag = chosen.get(), _LOWEST_TAG + tag % _LOWEST_TAG
            send, receive = group.send, group.recv
            works: list[Any] = []
            for tensors, place, sends in arguments:
                try:
                    works.append((send if sends else receive)(tensors, place, tag))
                except RuntimeError as error:  # the other peers still get their messages
                    works.append(error)
            calls["send"] += sent
            calls["recv"] += len(works) - sent
            return partial(_wait_on_gloo, works, messages)

        return start

    def _post_through_the_host(self, chosen: _Group, messages: Posting, tag: int) -> Wait:
        staged, uploads = [], []
        for peer, on_device, sends in messages:
            on_host = torch.empty_like(on_device, device=_HOST)
            staged.append((peer, on_host.copy_(on_device) if sends else on_host, sends))
            uploads += [] if sends else [(on_device, on_host)]
        wait_for_messages = self._host_messages(chosen, staged)(tag, False)

        def wait() -> None:
            try:
                wait_for_messages()
            finally:  # what has arrived counts, even if a peer was lost
                for on_device, on_host in uploads:
                    on_device.copy_(on_host)

        return wait

    @cached_property
    def stages_through_host(self) -> bool:
        """Whether gloo's messages need a copy, as its send and recv read host memory only."""
        return bool(self.device.type != "cpu")

    def collective(self, call: Collective, source: Any, target: Any, tag: int = CHECK_TAG) -> Wait:
        return self.prepare(call, source, target)(tag, False) or partial(_wait_for, [])

    def prepare(self, call: Collective, source: Any, target: Any) -> Start:
        """NCCL runs a blocking collective on the current stream, with no events."""
        if self._is_on_a_device and source is not None and source.is_cpu:
            return partial(self._start_from_the_host, call, source, target)
        group, calls, kind = self._groups[call.group], self.calls, self.device.type
        if call.kind == "all_to_all":
            return self._all_to_all(group, call, source, target)
        name, arguments, options = _as_torch_call(call, source, target, len(group.members))

        def start(tag: int, blocks: bool) -> Wait | None:
            work = getattr(dist, name)(
                *arguments, group=group.get(), async_op=not blocks, **options
            )
            group.state[kind] = True  # the group is now set up on all its ranks
            calls[name] += 1
            return None if blocks or work is None else work.wait

        return start

    def _all_to_all(self, group: _Group, call: Collective, source: Tensor, target: Tensor) -> Start:
        """Call the group's method, as torch's function spends longer on checks than on the call."""
        # The fake backend would fill the output from the input, and so raises.
        if self.is_fake and not any(call.source_counts):
            return lambda *_: None
        received, sent = (
            [] if call.is_even else [count * source.itemsize for count in counts]
            for counts in (call.target_counts, call.source_counts)
        )
        source, target, calls, kind = _bytes(source), _bytes(target), self.calls, self.device.type

        def start(tag: int, blocks: bool) -> Wait | None:
            method = getattr(group.get(), _ALL_TO_ALL)
            work = method(target, source, received, sent, _BLOCKING if blocks else _ASYNCHRONOUS)
            group.state[kind] = True
            calls["all_to_all_single"] += 1
            if blocks and work is not None:  # NCCL returns none, but other backends do
                work.wait()
            return None if blocks or work is None else work.wait

        return start

    def _start_from_the_host(
        self, call: Collective, source: Tensor, target: Any, tag: int, blocks: bool
    ) -> Wait | None:
        source = uploaded(source, self.device)
        target = source if call.kind == "broadcast" else target
        return self.prepare(call, source, target)(tag, blocks)


TRANSPORT = TorchDistributed

# torch 2.13 renamed these.
_ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL = (
    ("all_gather_single", "reduce_scatter_single", "all_to_all_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor", "alltoall_base")
)
_BLOCKING, _ASYNCHRONOUS = dist.AllToAllOptions(), dist.AllToAllOptions()
_BLOCKING.asyncOp, _ASYNCHRONOUS.asyncOp = False, True


def _as_torch_call(
    call: Collective, source: Any, target: Any, ranks: int
) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Return the name of torch's function for a collective, its arguments and its keywords.

    Data that is not reduced is sent as bytes.
    """
    kind, root = call.kind, call.root

    def parts(flat: Tensor | None) -> list[Tensor] | None:
        return None if flat is None else list(_bytes(flat).chunk(ranks))

    if kind == "all_gather":
        return _ALL_GATHER, (_bytes(target), _bytes(source)), {}
    if kind == "broadcast":
        return kind, (_bytes(target),), {"group_src": root}
    if kind == "gather":
        return kind, (_bytes(source), parts(target)), {"group_dst": root}
    if kind == "scatter":
        return kind, (_bytes(target), parts(source)), {"group_src": root}
    assert call.op is not None
    # A backend's sum of bools may leave bytes above 1.
    is_bool = source.dtype is torch.bool
    options = {"op": _ON_BOOLS[call.op] if is_bool else getattr(dist.ReduceOp, call.op.upper())}
    if kind == "reduce_scatter":
        return _REDUCE_SCATTER, (_reducible(target), _reducible(source)), options
    return kind, (_reducible(target),), options | ({"group_dst": root} if kind == "reduce" else {})


def _reducible(flat: Tensor) -> Tensor:
    """View bools as bytes, and complex numbers as pairs of real ones."""
    if flat.dtype is torch.bool:
        return _bytes(flat)
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _wait_for(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()


def _wait_on_gloo(works: Sequence[Any], messages: Posting) -> None:
    """Wait for every message, and only then raise for those that failed."""
    errors: dict[int, RuntimeError] = {}
    senders: set[int] = set()
    for work, (peer, _, sends) in zip(works, messages, strict=True):
        try:
            if isinstance(work, RuntimeError):
                raise work
            work.wait()
        except RuntimeError as error:
            errors.setdefault(peer, error)
            senders.update(() if sends else [peer])
    if errors:
        # After one timeout gloo fails all other messages too, though their peers may be alive.
        gone = [peer for peer, error in errors.items() if not _TIMEOUT.search(str(error))]
        lost = gone or list(errors)[:1]
        raise MessagesFailed(errors[lost[0]], lost, senders, timed_out=len(gone) < len(errors))
