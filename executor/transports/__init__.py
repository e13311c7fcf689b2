"""The table of transports. One is loaded only once the caller has loaded its library."""

from functools import cache
from importlib import import_module

from .transport import Transport

# A library's module, and the module here whose TRANSPORT serves it. The first has priority.
TRANSPORTS = {
    "torch.distributed": "torch_distributed",
    "mpi4py.MPI": "mpi",
}


@cache
def load_transport(module: str) -> type[Transport]:
    transport: type[Transport] = import_module(f".{module}", __name__).TRANSPORT
    return transport
