"""Common clusters. Bandwidths are measured ones where such are public.

benchmarks/nccl_prices.py fits the `nccl` tables. What a table leaves out is as on H100s.
"""

from typing import Any

_MEASURED = "stas00/ml-engineering"
_NCCL = "latencies from NCCL 2.30's tuning tables"
_FITTED = "NCCL fitted to NVIDIA's nccl-tests runs in aiconfigurator"
_AS_H100 = f"{_FITTED}, and between nodes as on H100s"

_A100_NCCL = {
    "launch": 1.14e-5,
    "message_launch": 2.7e-6,
    "intra_hop": 8.15e-7,
    "intra_ramp": 2.45e-5,
    "intra_channel_bandwidth": 2e10,  # from NCCL's tuning.cc
}

PRESETS: dict[str, dict[str, Any]] = {
    "h100": {
        "note": f"8 H100s on NVLink, each with NDR InfiniBand ({_MEASURED}; {_NCCL}; {_FITTED}, "
        "and between nodes to autoparallel's model)",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 3.68e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 5e10, "latency": 1.4e-5},
        "copy_bandwidth": 1.5e12,
        "nccl": {},
    },
    "h200": {
        "note": f"8 H200s on NVLink, each with NDR InfiniBand ({_MEASURED}; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 3.68e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 5e10, "latency": 1.4e-5},
        "copy_bandwidth": 2.2e12,
        "nccl": {
            "launch": 5.53e-6,
            "message_launch": 5.48e-6,
            "intra_hop": 9.13e-7,
            "intra_ramp": 1.03e-5,
        },
    },
    "b200": {
        "note": "8 B200s on NVLink, each with a 100 GB/s NIC "
        f"(aiconfigurator; {_NCCL}; NVLink and {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 6.38e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1e11, "latency": 1.4e-5},
        "copy_bandwidth": 3.6e12,
        "nccl": {
            "launch": 8.6e-6,
            "message_launch": 5.5e-6,
            "intra_hop": 1.36e-6,
            "intra_ramp": 1.31e-5,
        },
    },
    "gb200": {
        "note": "72 GB200s in one NVLink domain, each with a 100 GB/s NIC "
        f"(aiconfigurator; {_NCCL}; NVLink and {_AS_H100})",
        "ranks_per_node": 72,
        "nics_per_node": 72,
        "intra": {"bandwidth": 6.23e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1e11, "latency": 1.4e-5},
        "copy_bandwidth": 3.6e12,
        "nccl": {
            "launch": 9.23e-6,
            "message_launch": 5.61e-6,
            "intra_hop": 1.19e-6,
            "intra_ramp": 1.35e-5,
        },
    },
    "a100": {
        "note": f"8 A100s on NVLink, each with HDR InfiniBand ({_MEASURED}; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 2.4e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
        "nccl": _A100_NCCL,
    },
    "ethernet": {
        "note": f"8 A100s on NVLink ({_MEASURED}) that share one 100G Ethernet NIC "
        f"(NCCL's topo.h; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 1,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1.2e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
        "nccl": _A100_NCCL,
    },
}
