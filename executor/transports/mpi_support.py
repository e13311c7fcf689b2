"""What an MPI library can do with the memory of a GPU."""

import ctypes
import os

import numpy as np
from mpi4py import MPI

# Open MPI and MPICH have these extensions, which mpi4py does not wrap.
_QUERIES = {
    "cuda": ["MPIX_Query_cuda_support"],
    "rocm": ["MPIX_Query_rocm_support", "MPIX_Query_hip_support"],
}


def takes_pointers_of(platform: str) -> bool:
    """Tell whether MPI says that it reads "cuda" or "rocm" memory, and the user lets it."""
    if os.environ.get("SHARDPLAN_MPI_STAGING", "0") not in ("", "0"):
        return False
    library = ctypes.CDLL(MPI.__file__)
    queries = (getattr(library, name, None) for name in _QUERIES[platform])
    return any(query and query() == 1 for query in queries)


def collectives_are_safe(comm: MPI.Comm) -> bool:
    """Tell whether nonblocking collectives can take any rank's arrays. All ranks call this.

    Open MPI promises messages on GPU memory, but not those collectives.
    """
    if MPI.get_vendor()[0] != "Open MPI":
        return True
    any_direct = np.array([any(map(takes_pointers_of, _QUERIES))], np.intc)
    comm.Allreduce(MPI.IN_PLACE, any_direct, MPI.MAX)
    return not any_direct[0]
