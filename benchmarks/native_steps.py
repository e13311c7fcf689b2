"""Counts the steps of the test cases that are one collective, on torch's fake backend.

Each case gets a world of its own ranks and a DeviceMesh for each of its meshes. One rank of each
step then makes the calls that it would make on NCCL.
"""

import json
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.ir.calls import calls_on_nccl
from shardplan.pytorch.dtensor.mesh_groups import communicator_with

CASES = Path(__file__).parents[1] / "tests" / "cases"


def layout_of(shape, side):
    if "boxes" in side:
        return sp.Layout.from_boxes(shape, {int(rank): own for rank, own in side["boxes"].items()})
    return sp.Layout(shape, sp.Mesh(side["mesh"], ranks=side.get("ranks")), side["placements"])


def calls_of(plan, rank):
    """The calls of a warm run."""
    source, target = plan.tensors[0].source, plan.tensors[0].target
    dist.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=plan.participants[-1] + 1
    )
    meshes = dict.fromkeys(end.layout.mesh for end in (source, target) if end.layout.mesh)
    group = communicator_with(
        *(DeviceMesh("cpu", torch.tensor(m.ranks).view(m.shape)) for m in meshes)
    )
    shapes, dtype = source.layout.local_shape(rank), getattr(torch, source.dtype)
    shapes = [shapes] if isinstance(shapes, tuple) else shapes or [(0,)]
    local = [torch.empty(shape, dtype=dtype) for shape in shapes]
    for _ in range(2):
        group.transport.calls.clear()
        sp.execute(plan, local, group=group)
    dist.destroy_process_group()
    return group.transport.calls


def main():
    kinds, others = Counter(), []
    for case in (
        case for path in sorted(CASES.glob("*.json")) for case in json.loads(path.read_text())
    ):
        plan = sp.plan(
            *(layout_of(case["shape"], case[end]) for end in ("src", "dst")), case["dtype"]
        )
        for step, (collective, obstacle) in zip(plan.steps, calls_on_nccl(plan), strict=True):
            if not step.groups:
                continue
            made = calls_of(plan, step.groups[0][0])
            name = collective or "batch_isend_irecv"
            assert any(function.startswith(name) for function in made), (case["id"], made)
            assert made.total() <= sum(one.rounds for one in plan.steps), (case["id"], made)
            kinds[collective] += 1
            if not collective:
                others.append(f"| `{case['id']}` | {step.kind} | {obstacle} |")
    native = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common() if kind)
    print(f"{kinds.total() - len(others)} of {kinds.total()} steps are one collective: {native}.\n")
    print("| Case | Step | It is messages, as |\n|-|-|-|", *others, sep="\n")


if __name__ == "__main__":
    main()
