"""Loads safetensors of 1 GiB into 4 ranks, beside whole tensors and torch's distributed reader."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from memory import race_to_fill
from race_dtensor import torch_placements
from safetensors import safe_open
from safetensors.torch import save_file
from timing import on_local_ranks, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import zeros

import shardplan as sp

DIM, KV, FFN, VOCAB, LAYERS = 2048, 512, 5632, 32000, 10
LIMIT = "16MiB"


def files():
    """Yield each file's tensors, with their shapes and their placements on the servers."""
    yield {"embed": ((VOCAB, DIM), "S(0)"), "head": ((VOCAB, DIM), "S(0)"), "norm": ((DIM,), "R")}
    rows = {"q": DIM, "k": KV, "v": KV, "gate": FFN, "up": FFN}
    layer = {name: ((count, DIM), "S(0)") for name, count in rows.items()}
    layer |= {"o": ((DIM, DIM), "S(1)"), "down": ((DIM, FFN), "S(1)")}
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), ((DIM,), "R"))
    for layers in (range(LAYERS // 2), range(LAYERS // 2, LAYERS)):
        yield {f"{n}.{name}": own for n in layers for name, own in layer.items()}


def write(folder):
    for number, own in enumerate(files()):
        tensors = {
            name: torch.rand(shape, dtype=torch.bfloat16) for name, (shape, _) in own.items()
        }
        save_file(tensors, Path(folder, f"model-{number}.safetensors"))


def model(mesh, placements=None):
    """Return zeros, by default as tensor parallelism lays them out."""
    return {
        name: zeros(
            shape, dtype=torch.bfloat16, device_mesh=mesh, placements=torch_placements(text)
        )
        for own in files()
        for name, (shape, usual) in own.items()
        for text in [(placements or usual).replace("-1", str(len(shape) - 1))]
    }


def main(folder, laps):
    warnings.simplefilter("ignore")
    mesh = init_device_mesh("cpu", (4,))
    for label, placements in (("Shards of rows", "S(0)"), ("tp=4", None)):
        say(f"\n{label}\n")
        race_into(model(mesh, placements), folder, laps)


def race_into(dst, folder, laps):
    rank = dist.get_rank()

    def whole_and_slice(backend):
        for path in sorted(Path(folder).glob("*.safetensors")):
            with safe_open(path, "pt", backend=backend) as file:
                for name in file.offset_keys():
                    whole, (placement,) = file.get_tensor(name), dst[name].placements
                    own = whole.chunk(4, placement.dim)[rank] if placement.is_shard() else whole
                    dst[name].to_local().copy_(own)

    calls = {
        "`sp.load`": partial(sp.load, folder, dst),
        f"`sp.load` within {LIMIT}": partial(sp.load, folder, dst, memory_limit=LIMIT),
        "Whole tensors read, and sliced": partial(whole_and_slice, "pread"),
        "Whole tensors mapped, and sliced": partial(whole_and_slice, "mmap"),
        "`HuggingFaceStorageReader`": lambda: dcp.load(
            dst, storage_reader=dcp.HuggingFaceStorageReader(folder)
        ),
    }
    race_to_fill(dst, calls, laps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=7)
    with tempfile.TemporaryDirectory() as checkpoint:
        write(checkpoint)
        on_local_ranks(4, main, checkpoint, parser.parse_args().laps)
