"""A weight-transfer engine and a model loader for vLLM, both of which use a Subscriber."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ..ir.errors import ShardplanError
from ..transfer.loaders import LoaderDestination
from ..transfer.publishing.subscriber import Subscriber
from .staging import Staging


@dataclass
class Options(WeightTransferInitInfo):
    """The arguments of a Subscriber. A trainer often has tensors that an engine does not take."""

    address: str
    token: str | None = field(default=None, repr=False)
    transport: str = "auto"
    timeout: float = 60
    memory_limit: int | str | None = None
    strict: bool = False
    keep: list[str] = field(default_factory=list)
    in_place: bool = False
    """Whether to write straight into the parameters, which vLLM must not have repacked."""

    def subscriber(self, loader: Any) -> Subscriber:
        arguments = {name: value for name, value in vars(self).items() if name != "in_place"}
        return Subscriber(loader, group=get_world_group().cpu_group, **arguments)


@dataclass
class NoOptions(WeightTransferUpdateInfo):
    pass


class SubscribingEngine(WeightTransferEngine):
    """Each `update_weights` pulls the next version."""

    init_info_cls, update_info_cls = Options, NoOptions
    supports_draft_weight_update = False
    _subscriber: Subscriber | None = None

    def init_transfer_engine(self, init_info: Options) -> None:
        self.shutdown()
        self._staging = None if init_info.in_place else Staging(self.model, self.model_config)
        self._destination = LoaderDestination((self._staging or self.model).load_weights)
        self._subscriber = init_info.subscriber(self._destination)

    def start_weight_update(self) -> None:
        """Do nothing, so that a pull which fails leaves a staged engine as it was."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # vLLM's own would wait for an accelerator, even on a machine that has none.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: NoOptions) -> None:
        if self._subscriber is None:
            raise ShardplanError("No address is known; call init_weight_transfer_engine first.")
        self._subscriber.pull()
        if self._staging:
            self._staging.apply(self._destination.unwritten)

    def finish_weight_update(self) -> None:
        """Do nothing, as each update is whole."""

    def shutdown(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = None


class SubscribingLoader(BaseModelLoader):
    """Starts an engine from the publisher's newest version, in place of a checkpoint."""

    def download_model(self, model_config: Any) -> None:
        """Do nothing, as there are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        try:
            options = Options(**self.load_config.model_loader_extra_config)
        except TypeError as error:
            raise ShardplanError(
                f"model_loader_extra_config is wrong ({error}); write {{'address': 'host:port'}}."
            ) from None
        with options.subscriber(model.load_weights) as subscriber:
            subscriber.pull()
