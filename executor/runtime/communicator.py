"""Finds a group's communicator, which holds all the state that shardplan keeps for it."""

import logging
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ...ir.caches import on_clear
from ...ir.errors import ShardplanError, brief
from ...ir.plan import Plan
from ...ir.routing import Groups
from ..arrays.library import StreamContext
from ..lowering.program import Program
from ..transports import TRANSPORTS, load_transport
from ..transports.transport import NOT_A_MEMBER, Transport
from .executable import Executable, remember
from .failures import FailedCalls
from .handles import RunQueue
from .interpreter import Pool, Scratch

logger = logging.getLogger("shardplan")

# Enough for the host, the side stream and two of the caller's streams.
_MOST_POOLS = 4
CHECKED_PLANS_KEPT = 2**14
"""How many checked plans a group remembers for each set of participants."""


class _WorldState:
    """The state that all groups of one world share, since they may share connections and memory."""

    def __init__(self) -> None:
        self.runs = RunQueue()
        self.pools: dict[object, Pool] = {}
        """The host's scratch by its library, and a device's by that device and a stream."""
        self.executables: dict[int, tuple[Executable, weakref.ref[Plan]]] = {}
        self.side_streams: dict[Any, Any] = {}
        self.logged_warnings: set[str] = set()
        self.missing_groups: set[Groups] = set()
        """The rank groups for which the user has been warned that no process group exists."""
        _WORLDS.add(self)


_WORLDS: weakref.WeakSet[_WorldState] = weakref.WeakSet()


@on_clear
def _drop_scratch_and_programs() -> None:
    # A run in flight has taken its scratch out of the pool and holds its program, so it goes on.
    for world in list(_WORLDS):
        world.pools.clear()
        world.executables.clear()


class Communicator:
    """Holds a group's transport, its checked plans, its runs in flight and its caches.

    A communicator with a `parent` shares the parent's queue of runs, scratch and executables.
    """

    def __init__(self, transport: Transport, parent: "Communicator | None" = None) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self.world: _WorldState = parent.world if parent else _WorldState()
        self.runs = self.world.runs
        self.failed_calls = FailedCalls()
        self.on_phase: Callable[[int, int], None] | None = None
        """Is called as each phase starts, with its number from 1 and the number of phases."""
        self.checked: dict[str, dict[tuple[str, str], None]] = {}
        """For each set of participants, the digests that they have compared, oldest first."""
        self.subgroups: dict[Hashable, Communicator] = {}
        """Communicators for the same group that also use some of its subgroups."""

    def with_transport(self, transport: Transport) -> "Communicator":
        """Return a communicator for the same ranks, on a transport that knows more subgroups."""
        child = Communicator(transport, self)
        child.checked, child.failed_calls = self.checked, self.failed_calls
        return child

    def executable(self, plan: Plan) -> Executable:
        """Return the verified form of a plan, which is cached for as long as the plan lives.

        The key is the plan's identity, since hashing a plan would take longer than a small run.
        """
        return (self.world.executables.get(id(plan)) or self._verified(plan))[0]

    def _verified(self, plan: Plan) -> tuple[Executable, weakref.ref[Plan]]:
        executables, key = self.world.executables, id(plan)
        executables[key] = Executable(plan), weakref.ref(plan, lambda _: executables.pop(key, None))
        return executables[key]

    def scratch(self, transport: Transport, context: StreamContext, program: Program) -> Scratch:
        """Return the scratch for a run.

        Host memory is pooled to avoid page faults. On a GPU, torch's allocator is the better pool,
        except for messages: it holds their memory back until they have run, so a host that runs
        ahead would take a new block for every run.
        """
        size = program.scratch_bytes
        if context.is_on_the_host:
            return self._pool(transport.library, transport).take(size)
        with context.entered():  # an allocator's block belongs to the stream that takes it
            if program.message_groups and context.can_pool:
                return self._pool((transport.device, context.stream), transport).take(size)
            return Scratch(transport.library, transport.device, size)

    def _pool(self, key: object, transport: Transport) -> Pool:
        if (pool := self.world.pools.get(key)) is None:
            pool = Pool(transport.library, transport.device)
            remember(self.world.pools, key, pool, _MOST_POOLS)
        return pool

    def side_stream(self, transport: Transport) -> Any:
        """Return the stream for a device's asynchronous runs, or None for the host."""
        if (device := transport.device) not in self.world.side_streams:
            self.world.side_streams[device] = transport.library.new_stream(device)
        return self.world.side_streams[device]

    def has_checked(self, executable: Executable) -> bool:
        """Tell whether a plan's participants have compared it. They all get the same answer."""
        digests = executable.digest, self.transport.capabilities.digest
        return digests in self.checked.get(executable.ranks_digest, ())

    def mark_checked(self, executable: Executable) -> None:
        """Record that a plan's participants have compared it, and forget their oldest if need be.

        Only plans with exactly the same participants displace each other. Those ranks check them
        together and in one order, so they all forget the same plan at the same call.
        """
        if not self.has_checked(executable):
            digests = executable.digest, self.transport.capabilities.digest
            plans = self.checked.setdefault(executable.ranks_digest, {})
            remember(plans, digests, None, CHECKED_PLANS_KEPT)

    def begin_call(self, executable: Executable) -> int:
        """Prepare for a call among a plan's participants, and return the call's sequence number.

        This raises if one of them may still be in an earlier call that failed here.
        """
        if not executable.communicates:
            return 0
        if self.failed_calls.unsettled:
            self.failed_calls.settle(executable.participants, self.transport)
        numbers, ranks = self.failed_calls.numbers, executable.ranks_digest
        if ranks not in numbers:
            self.transport.meet(executable.participants)
        numbers[ranks] += 1
        return numbers[ranks]

    def record_failed_call(
        self,
        executable: Executable,
        error: BaseException,
        number: int | None = None,
        memory: object = None,
    ) -> None:
        """Record that a plan's call raised here.

        Pass its `number` if nothing was sent, and otherwise the `memory` of its calls.
        """
        if executable.communicates and not self.transport.is_fake:
            key = None if number is None else f"{executable.ranks_digest}/{number}"
            peers = set(executable.participants) - {self.rank}
            self.failed_calls.record(key, peers, error, memory)

    def recording_failures(self, ranks: Sequence[int]) -> AbstractContextManager[None]:
        """Treat an error in the block as a failed call among `ranks` that has sent nothing."""
        return self.failed_calls.recording(ranks, self.transport)

    def settle_failures(self, ranks: Sequence[int]) -> None:
        """Raise unless all of `ranks` have left every earlier call that failed on this rank."""
        self.failed_calls.settle(ranks, self.transport)

    def warn_once(self, message: str) -> None:
        """Log a warning, once for all the groups of a world."""
        if message not in self.world.logged_warnings:
            self.world.logged_warnings.add(message)
            logger.warning(message)

    def close(self) -> None:
        """Finish this group's runs, and then release what its transport holds."""
        self.runs.finish_all_of(self)
        self.transport.close()
        self.failed_calls.numbers.clear()  # so that a later call meets, and is refused there


def communicator_for(group: Any) -> Communicator | None:
    """Return a group's communicator, or None if this process is not a member.

    If `group` is None, it stands for the world.
    """
    if type(group) is Communicator:
        return group
    for library, module in TRANSPORTS.items():
        kind = sys.modules.get(library) and load_transport(module)
        if kind and (resolved := kind.resolve(group)) is not None:
            if resolved is NOT_A_MEMBER:
                return None
            known: Communicator | None = kind.state_of(resolved).get("communicator")
            return known or _stored_communicator(resolved, kind)
    if group is None:
        raise ShardplanError(
            "No process group exists, so no rank can be reached; call "
            "torch.distributed.init_process_group() first, pass an MPI communicator, "
            "or use simulate()."
        )
    raise ShardplanError(
        f"The group {brief(group)} is no process group or communicator of "
        f"{' or '.join(TRANSPORTS)}; pass one, or None."
    )


def member_of(group: Any) -> Communicator:
    """Return a group's communicator, and raise if this process is not a member."""
    communicator = communicator_for(group)
    if communicator is None:
        raise ShardplanError("This rank is not in the group; call only on its members.")
    return communicator


def _stored_communicator(group: Any, kind: type[Transport]) -> Communicator:
    """Return the communicator that is stored with a library's group, creating it on first use."""
    state = kind.state_of(group)
    if "communicator" not in state:
        world = kind.resolve(None)
        is_root = world is None or kind.state_of(world) is state
        state["communicator"] = Communicator(
            kind(group), None if is_root else _stored_communicator(world, kind)
        )
    communicator: Communicator = state["communicator"]
    return communicator
