"""Transfer, Subscriber and load behind one interface, so that a test can run through each."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import save_file
from torch import nn

import shardplan as sp


@contextmanager
def by_transfer(src, dst, group=None, **options):
    """Yield a function that makes one run, and returns the report if there is one."""
    transfer = sp.Transfer(src, dst, group, **options)
    yield lambda: (transfer.run(), transfer.report())[1]


@contextmanager
def by_pull(src, dst, group=None, *, dtype=None, transport="auto", **options):
    with (
        sp.Publisher(src, "127.0.0.1:0", group, dtype=dtype, transport=transport) as publisher,
        sp.Subscriber(dst, publisher.address, group, **options) as subscriber,
    ):
        yield lambda: (publisher.publish(), subscriber.pull(), subscriber.report())[2]


@contextmanager
def by_load(src, dst, group=None, **options):
    """`src` must be whole tensors. Each run saves their present values, and loads those."""

    def run():
        tensors = src.state_dict() if isinstance(src, nn.Module) else src
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
        sp.load(path, dst, group, **options)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        yield run


REPEATED = [by_transfer, by_pull]
every_way = pytest.mark.parametrize("way", [*REPEATED, by_load])
repeatedly = pytest.mark.parametrize("way", REPEATED)


def once(way, *arguments, **options):
    with way(*arguments, **options) as run:
        return run()
