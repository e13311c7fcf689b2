"""Writes a candidate down as a plan, and verifies its values."""

from ..ir.chunks import count_chunks
from ..ir.dtypes import DType
from ..ir.layout.layout import Layout
from ..ir.plan import Plan, Tensor
from ..ir.steps import Buffer, Cost, Move, Replicas, Step
from ..ir.verify import verify_values
from .candidate import Candidate
from .cost.lower_bound import lower_bound
from .cost.memory import Operation
from .cost.model import Task
from .problem import by_problem


def assemble(candidate: Candidate, named: bool = False) -> Plan:
    """Return the plan. If it is `named`, each buffer's name starts with its tensor's."""

    def buffer(tensor: str, name: str, layout: Layout, dtype: DType) -> Buffer:
        return Buffer(name=f"{tensor}/{name}" if named else name, layout=layout, dtype=dtype.name)

    tensors = {
        name: Tensor(
            name=name,
            source=buffer(name, "source", problem.source, problem.dtype),
            target=buffer(name, "target", problem.target, problem.target_dtype),
            strategy=candidate.strategies[problem],
        )
        for name, problem in candidate.tensors.items()
    }

    def cost(operations: tuple[Operation, ...], count: int) -> Cost:
        return candidate.model.price([Task(one, n, count) for n, one in enumerate(operations)]).cost

    steps = []
    for bucket in candidate.buckets:
        held, depth = [tensors[name].source for name in bucket.names], 0
        for stage, operations in zip(bucket.stages, bucket.operations(), strict=True):
            # One tensor's phases follow from the graph. Several are placed in their buckets.
            start = bucket.start + depth if len(tensors) > 1 else None
            depth += len(stage.edges)
            first, last = stage.edges[0], stage.edges[-1]
            wanted = [
                tensors[name].target
                if stage is bucket.stages[-1]
                else buffer(name, f"stage{depth}", last.target, last.volume.output_dtype)
                for name in bucket.names
            ]
            routing = first.volume.routing
            via = first.target if len(stage.edges) > 1 else None
            moves = (
                Move(
                    tensor=name,
                    input=a,
                    output=b,
                    reduce=routing.reduction(),
                    via=via,
                    slices=bucket.chunks,
                )
                for name, a, b in zip(bucket.names, held, wanted, strict=True)
            )
            steps.append(
                Step(
                    kind=stage.kind,
                    groups=stage.groups,
                    moves=tuple(moves),
                    rounds=count_chunks(bucket.chunks),
                    start=start,
                    replicas=Replicas(rotation=routing.rotation, nodes=routing.nodes),
                    staging=stage.staging,
                    cost=cost(tuple(operations), len(bucket.names)),
                )
            )
            held = wanted

    alike = by_problem(candidate.tensors)
    options = next(iter(alike))
    counts = {problem.ends: len(names) for problem, names in alike.items()}
    bound = options.bound if len(tensors) == 1 else lower_bound(counts, options.topology)
    plan = Plan(
        format_version=2,
        named=named,
        tensors=tuple(tensors.values()),
        steps=tuple(sorted(steps, key=lambda step: step.start or 0)),
        topology=options.topology,
        objective=options.objective,
        memory_limit=options.memory_limit,
        cost=candidate.estimate.cost,
        floor=bound.floor(),
    )
    verify_values(plan)
    return plan
