"""The plug-in through which vLLM takes its weights from a Publisher. Only vLLM loads it."""

from contextlib import suppress


def register() -> None:
    """Add the weight transfer backend and the load format, both named "shardplan"."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader

    from .engine import SubscribingEngine, SubscribingLoader

    # vLLM may load its plug-ins more than once in a process.
    with suppress(ValueError):
        WeightTransferEngineFactory.register_engine("shardplan", SubscribingEngine)
        register_model_loader("shardplan")(SubscribingLoader)
