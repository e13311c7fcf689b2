"""The communicator owns all the state of a group."""

import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ...ir.plan import Plan
from ...ir.routing import Groups
from ..arrays.library import Library, StreamContext
from ..arrays.numpy import NUMPY
from ..lowering.program import Program
from ..transports.transport import Transport
from .executable import Executable, remember
from .failed_calls import FailedCalls
from .handles import RunQueue
from .losses import Losses
from .pool import Pool
from .repeats import place_of

logger = logging.getLogger("shardplan")

_ON_THE_HOST = NUMPY.context(None)
# For the host, the side stream and two of the caller's streams.
_MOST_POOLS = 4


class Communicator:
    """A group's transport, its checked plans, its runs in flight and its caches.

    Groups of one world may share connections and memory, so a communicator with a `parent` shares
    its queue of runs, its scratch and its executables.
    """

    def __init__(self, transport: Transport, parent: "Communicator | None" = None) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.runs: RunQueue = parent.runs if parent else RunQueue()
        self._pools: dict[tuple[Library, Any, Hashable], Pool] = parent._pools if parent else {}
        self._executables: dict[int, tuple[Executable, object]] = (
            parent._executables if parent else {}
        )
        self._side_streams: dict[Any, Any] = parent._side_streams if parent else {}
        self._advice: set[str] = parent._advice if parent else set()
        self.failed_calls = FailedCalls()
        self.on_phase: Callable[[int, int], None] | None = None
        """Is told the number of each phase that this rank has started, from 1, and the count."""
        self.checked: set[tuple[str, str]] = set()
        """The digests of plans and of subgroups that ranks have compared. None is ever dropped."""
        self.missing_groups: set[Groups] = parent.missing_groups if parent else set()
        """The groups of steps that it has warned of, as they are no process groups."""
        self.subgroups: dict[Hashable, Communicator] = {}
        """Communicators for the same group that also use some of its subgroups."""

    def with_transport(self, transport: Transport) -> "Communicator":
        """Return a communicator for the same ranks, on a transport that knows more subgroups."""
        child = Communicator(transport, self)
        child.checked, child.failed_calls = self.checked, self.failed_calls
        return child

    def executable(self, plan: Plan) -> Executable:
        """Verify a plan once, and keep what is made from it for as long as the plan lives.

        Plans are told apart by identity, as hashing one would take longer than a small run.
        """
        executables, number = self._executables, id(plan)
        if number not in executables:
            executable = Executable(plan)
            executables[number] = executable, weakref.ref(plan, lambda _: executables.pop(number))
        return executables[number][0]

    def pool(self, transport: Transport, context: StreamContext, program: Program) -> Pool:
        """Return the pool for a run's scratch.

        Fresh host memory costs a page fault a page. On a GPU torch's allocator is the better pool,
        except for messages: it holds their memory back until they have run, so a host that runs
        ahead would take a new block for every run.
        """
        if context.stream is not None and not (context.can_pool and program.message_groups):
            return Pool(transport.library, transport.device)
        place = transport.library, transport.device, context.stream
        return self._pools.get(place) or remember(self._pools, place, Pool(*place[:2]), _MOST_POOLS)

    def side_stream(self, transport: Transport) -> Any:
        """Return the stream of a device's asynchronous runs, or None for the host."""
        if (device := transport.device) not in self._side_streams:
            self._side_streams[device] = transport.library.new_stream(device)
        return self._side_streams[device]

    def run_again(self, plan: Plan, local: Any, out: Any, check: bool | None) -> bool:
        """Run a plan if a run on the same memory has left nothing to check, and tell whether."""
        executable, transport = self.executable(plan), self.transport
        if check or not executable.repeats or self.failed_calls.are_open:
            return False
        repeat = executable.repeats.get((transport, place_of(local, out)))
        if not repeat or (check is None and self.digests(executable) not in self.checked):
            return False
        ranks = executable.participants
        self.runs.flush()
        if executable.communicates:
            transport.meet(ranks)
            self.failed_calls.number(executable.ranks_digest)
        logger.debug("Rank %d starts a run over %s", self.rank, transport.name)
        try:
            try:
                repeat.run(local, out, self.pool(transport, _ON_THE_HOST, repeat.program))
            except transport.failures as error:
                losses = Losses(executable.lowering(self.rank, transport.capabilities))
                losses.note(0, error)
                raise losses.error(stopped_in=0) from error
        except BaseException as error:
            if executable.communicates:
                self.failed_calls.note(None, set(ranks) - {self.rank}, error)
            raise
        return True

    def digests(self, executable: Executable) -> tuple[str, str]:
        """Return what ranks compare in a check, and what `checked` then holds."""
        return executable.digest, self.transport.capabilities.digest

    def advise(self, message: str) -> None:
        """Log a warning, once for all the groups of a world."""
        if message not in self._advice:
            self._advice.add(message)
            logger.warning(message)

    def close(self) -> None:
        """Finish this group's runs, and then release what its transport holds."""
        self.runs.finish_all_of(self)
        self.transport.close()

    def release_scratch(self) -> None:
        self._pools.clear()
