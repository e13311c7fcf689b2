"""The plug-in through which vLLM takes its weights from a Publisher."""

from contextlib import suppress

from .updating import update

__all__ = ["register", "update"]


def register() -> None:
    """Add a weight transfer backend and a load format, both named "shardplan". vLLM calls this."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.worker.worker_base import WorkerBase

    from .engine import SubscribingEngine, SubscribingLoader, run_on_a_worker

    WorkerBase.shardplan = run_on_a_worker
    # vLLM may load its plug-ins more than once in a process.
    with suppress(ValueError):
        WeightTransferEngineFactory.register_engine("shardplan", SubscribingEngine)
        register_model_loader("shardplan")(SubscribingLoader)
