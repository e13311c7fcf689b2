"""Prices a finished Plan from its steps, and verifies the costs that it states."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from ...ir.calls import MoveShards, ends_of
from ...ir.dtypes import DTYPES, DType
from ...ir.geometry.columns import total
from ...ir.layout.layout import Layout, shard_table
from ...ir.plan import Plan
from ...ir.protocol import ALIGNMENT
from ...ir.records import changed
from ...ir.schedule import Reshard
from ...ir.steps import Cost, Floor
from ...ir.verify import verification_error, verify_values
from .lower_bound import lower_bound
from .memory import Operation
from .model import PARTS, CostModel, Estimate, Resident, Task
from .volume import Volume


class PricedPlan:
    """Verifies a plan's values, and prices its steps with the cost model.

    If `counts` is given, each tensor stands for that many tensors which take the same steps.
    """

    def __init__(self, plan: Plan, counts: Mapping[str, int] | None = None) -> None:
        self.plan, self.schedule = plan, verify_values(plan)
        self._counts = counts or {tensor.name: 1 for tensor in plan.tensors}
        several = sum(self._counts.values()) > 1
        self.model = CostModel(plan.topology, ends_of(plan), plan.memory_limit, several)
        self._moves: dict[Hashable, MoveShards] = {}
        self._volumes: dict[Hashable, Volume] = {}
        self._tasks: list[Counter[tuple[Operation, int]]] = [Counter() for _ in plan.steps]
        later = None
        for reshard in reversed(self.schedule.reshards):
            later = self._operation(reshard, later)
            self._tasks[reshard.number - 1][later, reshard.start] += self._counts[
                reshard.move.tensor
            ]
        tasks = [Task(*task, count) for of_step in self._tasks for task, count in of_step.items()]
        self.estimate = self.model.price(tasks, list(self._residents()))

    def volume(self, reshard: Reshard) -> Volume:
        """Return what each rank sends, receives and copies in a reshard."""
        if (signature := reshard.signature()) not in self._volumes:
            dtypes = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
            self._volumes[signature] = Volume(
                reshard.routing(), *dtypes, reshard.adjoint, self.plan.order
            )
        return self._volumes[signature]

    def _move(self, reshard: Reshard) -> MoveShards:
        """Return the shards of a reshard's whole move. A move with a via is two reshards."""
        whole = reshard._replace(input=reshard.move.input, output=reshard.move.output)
        if (signature := whole.signature()) not in self._moves:
            dtypes = DTYPES[whole.input.dtype], DTYPES[whole.output.dtype]
            self._moves[signature] = MoveShards(whole.routing(), *dtypes, whole.adjoint)
        return self._moves[signature]

    def _operation(self, reshard: Reshard, later: Operation | None) -> Operation:
        """Convert a reshard to an Operation. `later` is the Operation of the next reshard."""
        assert reshard.step is not None
        move, lifetimes = reshard.move, self.schedule.lifetimes
        pipelined = (
            buffer.name in lifetimes and lifetimes[buffer.name].pipelined
            for buffer in (reshard.input, reshard.output)
        )
        return Operation(
            self.volume(reshard),
            move.slices,
            next(pipelined),
            next(pipelined),
            reshard.step.staging,
            kind=reshard.step.kind if reshard.input is move.input else None,
            second_half=None if reshard.output is move.output else later,
            move=self._move(reshard) if self.model.calls else None,
        )

    def _residents(self) -> Iterator[Resident]:
        """Yield the intermediate buffers that hold whole shards and not a chunk at a time."""
        for reshard in self.schedule.reshards:
            lifetime = self.schedule.lifetimes.get(reshard.output.name)
            if lifetime and not lifetime.pipelined:
                table = shard_table(reshard.output.layout)
                size = table.size * DTYPES[reshard.output.dtype].size + ALIGNMENT
                size *= self._counts[reshard.move.tensor]
                # One all_reduce may write it from the step's first phase on.
                start = lifetime.first - (reshard.move.via is not None)
                yield Resident(total(table.rank, size, self.model.ranks), start, lifetime.last + 1)

    def step_estimates(self) -> Iterator[Estimate]:
        """Price each step alone. Steps that differ only in when they start are priced once."""
        known: dict[tuple[Task, ...], Estimate] = {}
        for of_step in self._tasks:
            first = min(start for _, start in of_step)
            tasks = tuple(Task(op, start - first, count) for (op, start), count in of_step.items())
            if tasks not in known:
                known[tasks] = self.model.price(tasks)
            yield known[tasks]

    def alone(self, reshards: Sequence[Reshard]) -> Estimate:
        """Price one tensor's reshards in one step, as if the plan had no other tensor or step."""
        tasks, later = list[Task](), None
        for reshard in reversed(reshards):
            later = self._operation(reshard, later)
            tasks.append(Task(later, reshard.start - reshards[0].start))
        return self._model_of_one_tensor.price(tasks)

    @cached_property
    def _model_of_one_tensor(self) -> CostModel:
        if not self.model.several_tensors:
            return self.model
        return CostModel(self.plan.topology, ends_of(self.plan), self.plan.memory_limit)

    def floor(self) -> Floor:
        """Return the lower bounds on the time and bytes of any plan for these tensors."""
        if self.plan.is_adjoint:
            return Floor(seconds=0, total_bytes=0)
        tensors: Counter[tuple[Layout, Layout, DType, DType]] = Counter()
        for tensor in self.plan.tensors:
            a, b = tensor.source, tensor.target
            tensors[a.layout, b.layout, DTYPES[a.dtype], DTYPES[b.dtype]] += self._counts[
                tensor.name
            ]
        return lower_bound(tensors, self.plan.topology).floor()

    def with_costs(self) -> Plan:
        """Return the plan with all its stated costs replaced by the computed ones."""
        pairs = zip(self.plan.steps, self.step_estimates(), strict=True)
        steps = tuple(step.model_copy(update={"cost": estimate.cost}) for step, estimate in pairs)
        figures = {"steps": steps, "cost": self.estimate.cost, "floor": self.floor()}
        return self.plan.model_copy(update=figures)

    def check_costs(self) -> None:
        """Raise if the plan's stated costs differ from the computed ones, or break its limit."""
        plan = self.plan
        for number, (step, estimate) in enumerate(
            zip(plan.steps, self.step_estimates(), strict=True), 1
        ):
            _check_cost(step.cost, estimate, f"the cost of step {number}")
        _check_cost(plan.cost, self.estimate, "its cost")
        _check_figures(plan.floor, self.floor(), "its floor")
        check_limit(plan)


def check_limit(plan: Plan) -> None:
    """Refuse a plan that states more scratch than its memory limit."""
    if plan.memory_limit is not None and plan.cost.scratch_bytes > plan.memory_limit:
        cause = f"its scratch of {plan.cost.scratch_bytes} is above its limit"
        raise verification_error("its cost", f"{cause} of {plan.memory_limit}")


def verify(plan: Plan) -> None:
    """Prove that a plan gives every target element its value, and costs what it says.

    Raises ShardplanError otherwise.
    """
    PricedPlan(plan).check_costs()


def with_split_sizes(plan: Plan) -> Plan:
    """Return a plan whose all-to-alls are all called with split sizes, as traced ones must be."""
    if all(step.staging != "even" for step in plan.steps):
        return plan
    steps = tuple(changed(s, {"staging": "full"}) if s.staging == "even" else s for s in plan.steps)
    return PricedPlan(plan.model_copy(update={"steps": steps})).with_costs()


def with_time(stated: Cost, estimate: Estimate) -> Cost:
    """Return a cost with the estimate's time and bottleneck, or `stated` if it has them already."""
    part = estimate.parts[PARTS.index(stated.bottleneck)] if stated.bottleneck else 0
    if same_time(stated.seconds, estimate.seconds) and same_time(part, estimate.parts.max()):
        return stated
    return changed(stated, {"seconds": estimate.seconds, "bottleneck": estimate.bottleneck})


def same_time(first: float, second: float) -> bool:
    """Compare two predicted times. Machines may round a long sum differently."""
    return math.isclose(first, second, rel_tol=1e-6)


def _check_cost(stated: Cost, estimate: Estimate, where: str) -> None:
    _check_figures(stated, estimate.cost, where)
    if with_time(stated, estimate) is not stated:
        cause = f"it states the bottleneck {stated.bottleneck}, but has {estimate.bottleneck}"
        raise verification_error(where, cause)


def _check_figures(stated: Cost | Floor, expected: Cost | Floor, where: str) -> None:
    for name, value in expected:
        found = getattr(stated, name)
        is_right = same_time(found, value) if name == "seconds" else found == value
        if not is_right and name != "bottleneck":
            raise verification_error(where, f"it states {found} as {name}, but has {value}")
