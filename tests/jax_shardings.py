"""Prints seeded random shardings as JAX and XLA write them, each with JAX's own slices.

It runs in a process of its own, as JAX fixes its devices when it starts and does not survive fork.
"""

import json
import math
import os
import random

os.environ |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=12", "JAX_PLATFORMS": "cpu"}

import jax
import numpy as np
from jax._src.lib import xla_client
from jax._src.sharding_impls import GSPMDSharding
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

MESHES = [(2, 2), (4, 2), (2, 3), (2, 2, 2), (3, 2, 2), (2, 1, 3), (4,), (12,)]


def sample(sharding, shape, texts):
    slices = sharding.devices_indices_map(shape)
    boxes = {
        device.id: [own.indices(extent)[:2] for own, extent in zip(index, shape, strict=True)]
        for device, index in slices.items()
    }
    return {"shape": shape, "boxes": boxes, "texts": texts}


def named(rng):
    sizes, shape = rng.choice(MESHES), tuple(rng.choices([24, 48], k=rng.choice([1, 2, 2])))
    names, dims = ("data", "model", "z")[: len(sizes)], [[] for _ in shape]
    for name in rng.sample(names, rng.choice([0, 1, *[len(names)] * 4])):
        rng.choice(dims).append(name)
    entries = [tuple(own) if len(own) > 1 else own[0] if own else None for own in dims]
    while entries and entries[-1] is None and len(sizes) > 1 and rng.random() < 0.7:
        entries.pop()
    devices = np.reshape(jax.devices()[: math.prod(sizes)], sizes)
    mesh = Mesh(devices, names, axis_types=(AxisType.Explicit,) * len(sizes))
    sharding = NamedSharding(mesh, PartitionSpec(*entries))
    struct = jax.ShapeDtypeStruct(shape, "bfloat16", sharding=sharding)
    hlo = str(sharding._to_xla_hlo_sharding(len(shape)))
    texts = [
        (shape, rng.choice([str(mesh), repr(mesh), str(mesh.shape)]), repr(sharding.spec)),
        (shape, None, repr(sharding)),
        (None, None, repr(struct)),
        (None, str(mesh.abstract_mesh), str(jax.typeof(struct))),
        (shape, str(mesh), hlo),
        *[(shape, None, hlo)] * ("devices" in hlo),
    ]
    return sample(sharding, shape, texts)


def tiled(rng):
    grid, iota = list(rng.choice(MESHES)), None
    count, replicates = math.prod(grid), len(grid) > 1 and rng.random() < 0.5
    if rng.random() < 0.5:
        iota = rng.choice([mesh for mesh in MESHES if math.prod(mesh) == count])
        order = rng.sample(range(len(iota)), len(iota))
        devices = f"<={list(iota)}" + f"T({','.join(map(str, order))})" * (len(iota) > 1)
    else:
        devices = ",".join(map(str, rng.sample(range(count), count)))
    last = " last_tile_dim_replicate" * replicates
    hlo = xla_client.HloSharding.from_string(f"{{devices={grid}{devices}{last}}}")
    sharding, shape = GSPMDSharding(jax.devices()[:count], hlo), (12,) * (len(grid) - replicates)
    texts = [(shape, None, repr(sharding)), (shape, str(iota or count), str(hlo))]
    return sample(sharding, shape, texts)


if __name__ == "__main__":
    seeded = random.Random(0)
    print(json.dumps([make(seeded) for make in (named, tiled) for _ in range(80)]))
