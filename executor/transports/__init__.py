"""The registry of transports. Each is imported only once the caller has imported its library."""

from functools import cache
from importlib import import_module

from .transport import Transport

# Maps a library's module to the module here that defines its TRANSPORT, in order of priority.
TRANSPORTS = {
    "torch.distributed": "torch_distributed",
    "mpi4py.MPI": "mpi",
}


@cache
def load_transport(module: str) -> type[Transport]:
    transport: type[Transport] = import_module(f".{module}", __name__).TRANSPORT
    return transport
