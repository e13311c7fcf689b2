"""What vLLM calls in each worker: a weight-transfer engine, and a model loader."""

from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ..ir.errors import ShardplanError
from .reloading import Options, Reloader, engine_group, loader_of

# A server does nothing else while it waits for a version.
_SERVER_WAITS_SECONDS = 5


@dataclass
class Wanted(WeightTransferUpdateInfo):
    """The arguments of a pull."""

    version: int | None = None
    timeout: float | None = None


class SubscribingEngine(WeightTransferEngine):
    """Each `update_weights` pulls a version, and is whole by itself."""

    init_info_cls, update_info_cls = Options, Wanted
    supports_draft_weight_update = False
    _reloader: Reloader | None = None

    @property
    def reloader(self) -> Reloader:
        if self._reloader is None:
            raise ShardplanError("No publisher is known; call init_weight_transfer_engine first.")
        return self._reloader

    def init_transfer_engine(self, init_info: Options) -> None:
        self.shutdown()
        try:
            self._reloader = Reloader(self.model, self.model_config, self.device, init_info)
        except ShardplanError:
            # vLLM reads no answer after the first failure, and would take it for the next one.
            if engine_group().is_last_rank:
                raise

    def start_weight_update(self) -> None:
        """Do nothing, so that the weights stay as they are if no version comes."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # vLLM's own would wait for an accelerator even on a machine that has none.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Wanted) -> None:
        timeout = update_info.timeout
        if timeout is None and envs.VLLM_SERVER_DEV_MODE:
            timeout = _SERVER_WAITS_SECONDS
        self.reloader.pull(update_info.version, timeout)

    def finish_weight_update(self) -> None:
        """Do nothing, as each update is whole."""

    def shutdown(self) -> None:
        if self._reloader:
            self._reloader.close()
        self._reloader = None


def run_on_a_worker(worker: Any, step: str, version: int | None) -> dict[str, object]:
    """Do a worker's part of `update`, which is to poll, update or finish. A fault is returned."""
    engine = getattr(worker, "weight_transfer_engine", None)
    try:
        if not isinstance(engine, SubscribingEngine):
            raise ShardplanError("Start vLLM with weight_transfer_config={'backend': 'shardplan'}.")
        reloader = engine.reloader
        # An update that could not clear the caches is taken up again.
        is_repeated = reloader.is_unfinished and not reloader.is_spoiled
        is_repeated &= version in (None, reloader.version)
        if step == "poll" and not is_repeated:
            found, subscriber = reloader.subscriber.poll(version), reloader.subscriber
            patience = None if subscriber.is_connected else reloader.options.timeout
            return {"version": found, "patience": patience}
        if step == "update" and not is_repeated:
            _update(worker, reloader, version)
        reloader.is_unfinished = step != "finish"
        return {"version": reloader.version}
    except ShardplanError as fault:
        # A server with data parallelism passes on the answers of its first engine alone.
        if worker.parallel_config.data_parallel_index and engine_group().is_last_rank:
            raise
        return {"fault": str(fault)}


def _update(worker: Any, reloader: Reloader, version: int | None) -> None:
    worker.start_weight_update()
    try:
        worker.update_weights({"version": version, "timeout": reloader.options.timeout})
    except ShardplanError:
        if not reloader.is_spoiled:  # vLLM takes the weights for spoiled until an update ends
            worker.start_weight_update()
            worker.finish_weight_update()
        raise
    worker.finish_weight_update()


class SubscribingLoader(BaseModelLoader):
    """Starts an engine from the publisher's newest version, in place of a checkpoint."""

    def _options(self) -> Options:
        try:
            return Options(**self.load_config.model_loader_extra_config)
        except TypeError as error:
            raise ShardplanError(
                f"model_loader_extra_config is wrong ({error}); write {{'address': 'host:port'}}."
            ) from None

    def download_model(self, model_config: Any) -> None:
        """Do nothing, as there are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        with self._options().subscriber(loader_of(model), model.named_parameters()) as subscriber:
            subscriber.pull()

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **_: Any) -> None:
        """Pull the newest version into a model that has run, as after a sleep of level 2."""
        device = next(model.parameters()).device
        reloader = Reloader(model, model_config, device, self._options())
        try:
            reloader.pull(None, None)
        finally:
            reloader.close()
