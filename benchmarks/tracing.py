"""Times the trace of a loader that precedes each run, against a bare call of it on meta tensors.

The loader works as vLLM's do: it looks each parameter up by name, and copies a slice into it. For
the bare call the engine is on the meta device too. The traced engine's memory is never touched.
"""

import statistics
import time

import torch
from torch import nn

import shardplan as sp
from shardplan.transfer.catalog import Catalog, TensorInfo
from shardplan.transfer.loaders import LoaderDestination

RANKS, SHAPE = 8, (64, 16)
# Each case has so many layers, with so many fused parameters that each take so many tensors.
CASES = {"Llama-3-70B": (241, 1, 3), "Kimi-K2's experts": (61, 6, 384)}


class Engine(nn.Module):
    def __init__(self, layers, parameters, parts, device):
        super().__init__()
        shape = parts, SHAPE[0] // RANKS, SHAPE[1]
        self.layers = nn.ModuleList(nn.Module() for _ in range(layers))
        for layer in self.layers:
            for number in range(parameters):
                setattr(layer, f"w{number}", nn.Parameter(torch.empty(shape, device=device), False))

    def load_weights(self, pairs):
        parameters = dict(self.named_parameters())
        for name, whole in pairs:
            key, _, part = name.rpartition(".")
            target = parameters[key].data[int(part)]
            target.copy_(whole.narrow(0, target.shape[0], target.shape[0]))


def seconds(call):
    started = time.process_time()
    call()
    return time.process_time() - started


def race(sizes):
    bare, traced = Engine(*sizes, "meta"), Engine(*sizes, "cpu")
    names = [f"{key}.{part}" for key, _ in bare.named_parameters() for part in range(sizes[2])]
    info = TensorInfo(sp.Layout(SHAPE, sp.Mesh((1,)), "R"), "float32")
    destination = LoaderDestination(traced.load_weights)
    first = seconds(lambda: destination.bind(Catalog(dict.fromkeys(names, info)), lambda _: False))

    def bare_call():
        bare.load_weights((name, torch.empty(SHAPE, device="meta")) for name in names)

    turns = 15 if len(names) < 10_000 else 3
    times = [(seconds(bare_call), seconds(destination.current)) for _ in range(turns)]
    assert destination.current() is not None and not destination.whole
    return len(names), first, *map(statistics.median, zip(*times, strict=True))


if __name__ == "__main__":
    print("| Tensors | First trace, ms | Bare call, ms | Each run, ms | Over the bare call |")
    print("|-:|-:|-:|-:|-:|")
    for sizes in CASES.values():
        count, first, bare, again = race(sizes)
        times = " | ".join(f"{1e3 * one:,.1f}" for one in (first, bare, again))
        print(f"| {count:,} | {times} | {again / bare:.2f} |", flush=True)
