"""Loads each causal LM of transformers under FSDP2, sends it back, and counts the outcomes."""

import sys
from collections import defaultdict
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardplan as sp

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny_models import check_goes_both_ways, tiny


def outcome(model_type, mesh):
    model = tiny(model_type)
    if model is None:
        return "cannot be built tiny"
    try:
        check_goes_both_ways(model, mesh)
    except sp.ShardplanError as error:
        return f"refused: {error}"
    except AssertionError as error:
        return f"WRONG: {error}"
    except Exception as error:
        return f"fails in torch or transformers: {error!r:.200}"
    return "equal"


def main():
    dist.init_process_group("gloo")
    mesh, outcomes = init_device_mesh("cpu", (dist.get_world_size(),)), defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        found = [None] * mesh.size()
        dist.all_gather_object(found, outcome(model_type, mesh))
        outcomes[min(found, key=lambda one: one == "equal")].append(model_type)
    for text, names in outcomes.items() if not dist.get_rank() else ():
        print(len(names), text, *(() if text == "equal" else names))


if __name__ == "__main__":
    main()
