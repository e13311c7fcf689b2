"""The table of transports. One is loaded only once the caller has loaded its library."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from .transport import Transport

# A library's module, and the module here whose TRANSPORT serves it. The first has priority.
TRANSPORTS = {
    "torch.distributed": "torch_distributed",
    "mpi4py.MPI": "mpi",
}


def loaded_transports() -> Iterator[type[Transport]]:
    return (_load(module) for library, module in TRANSPORTS.items() if sys.modules.get(library))


@cache
def _load(module: str) -> type[Transport]:
    transport: type[Transport] = import_module(f".{module}", __name__).TRANSPORT
    return transport
