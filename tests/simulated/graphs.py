"""Graph capture, with the interface of `torch.cuda.CUDAGraph` and `torch.cuda.graph`."""

from contextlib import contextmanager

from .memory import stamp
from .observations import count, report
from .streams import HOST_CLOCK, STREAMS, Stream, current_stream, merge, on_stream, synchronize


class Graph:
    """Kernels and collectives that were recorded and not run. A replay uses the same addresses."""

    def __init__(self):
        self.is_capturing, self._used, self._work = False, [], []
        self.pool = []
        """The blocks allocated during the capture, with their memory, which the graph keeps."""

    def add(self, used, work):
        self._used += used
        self._work.append(work)

    def replay(self):
        if any(block.is_freed for block, _ in self._used):
            report("early free: a graph is replayed on memory that has been freed")
            return
        count(launches=1)
        stamp(stream := current_stream(), self._used)
        for block, _ in self.pool:  # no other tensor takes a graph's memory while it runs
            block.recorded.add(stream.stream_id)
        for work in self._work:
            work()

    def reset(self):
        self.pool, self._used, self._work = [], [], []


@contextmanager
def capture(graph, stream=None):
    """Record the block on a side stream. Streams that wait for that one are recorded too."""
    synchronize()
    origin = Stream() if stream is None else stream
    origin.graph, graph.is_capturing = graph, True
    try:
        with on_stream(origin):
            yield
    finally:
        captured = [stream for stream in STREAMS if stream.graph is graph]
        is_joined = all(origin.follows(stream.stream_id, stream.time) for stream in captured)
        graph.is_capturing = False
        for stream in captured:
            stream.graph = None
            merge(HOST_CLOCK, stream.clock)  # none of it ran, so later work cannot race with it
    if not is_joined:
        raise RuntimeError("The capturing stream has unjoined work")


def is_current_stream_capturing():
    return current_stream().graph is not None
