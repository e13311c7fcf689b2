"""Common clusters. Bandwidths are measured ones where such are public."""

from typing import Any

_MEASURED = "stas00/ml-engineering"
_NCCL = "latencies from NCCL 2.30's tuning tables"

PRESETS: dict[str, dict[str, Any]] = {
    "h100": {
        "note": f"8 H100s on NVLink, each with NDR InfiniBand ({_MEASURED}; {_NCCL})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 3.68e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 5e10, "latency": 1.4e-5},
        "copy_bandwidth": 1.5e12,
    },
    "a100": {
        "note": f"8 A100s on NVLink, each with HDR InfiniBand ({_MEASURED}; {_NCCL})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 2.4e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
    },
    "ethernet": {
        "note": f"8 A100s on NVLink ({_MEASURED}) that share one 100G Ethernet NIC "
        f"(NCCL's topo.h; {_NCCL})",
        "ranks_per_node": 8,
        "nics_per_node": 1,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1.2e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
    },
}
