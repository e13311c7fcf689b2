"""Pulls versions into a model that vLLM has loaded, and may have repacked for its kernels."""

import logging
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from vllm.distributed import get_dp_group, get_tp_group, get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo
from vllm.model_executor.model_loader import reload

from ..ir.errors import ShardplanError
from ..transfer.loaders import LoaderDestination
from ..transfer.patterns import checked_keep
from ..transfer.publishing.snapshots import synchronize
from ..transfer.publishing.subscriber import PullError, Subscriber
from ..types import Loader
from .layerwise import Staging, first_processed_layer, is_padding
from .updating import SPOILED

logger = logging.getLogger("shardplan")

_ENGINE_NAME = uuid.uuid4().hex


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
    """Whether to do without a host copy, if vLLM runs on the weights as they are loaded."""

    def subscriber(self, dst: Any, parameters: Iterable[tuple[str, Tensor]]) -> Subscriber:
        arguments = {name: value for name, value in vars(self).items() if name != "in_place"}
        optional = (name for name, parameter in parameters if _is_optional(parameter))
        arguments["keep"] = [*checked_keep(self.keep), *optional]
        subscriber = Subscriber(dst, group=engine_group().cpu_group, **arguments)
        subscriber.name = _ENGINE_NAME
        return subscriber


def _is_optional(parameter: Tensor) -> bool:
    """Tell whether vLLM has a default for a parameter, as for the scales of an fp8 KV cache."""
    return type(parameter).__name__ == "KVCacheScaleParameter"


def engine_group() -> Any:
    """Return vLLM's group of one engine's ranks. With data parallelism its world has several."""
    return get_world_group() if get_dp_group().world_size == 1 else get_tp_group()


def loader_of(model: Any) -> Loader:
    """Return a model's loader, which here passes over the names that the model does not know."""
    return partial(_load_known, model, set())


def _load_known(model: Any, unknown: set[str], pairs: Iterable[tuple[str, Tensor]]) -> Any:
    rest, name = iter(pairs), ""

    def known() -> Iterator[tuple[str, Tensor]]:
        nonlocal name
        for name, tensor in rest:
            if name not in unknown:
                yield name, tensor
        name = ""

    while True:
        try:
            return model.load_weights(known())
        except (KeyError, ValueError) as error:
            if not name or not (isinstance(error, KeyError) or "parameter named" in str(error)):
                raise
            unknown.add(name)


class Reloader:
    """Updates a model in one of three ways.

    Where vLLM can reload directly, it puts the weights back into their loader's layout for the
    pull, and repacks them afterwards. Otherwise a pull fills a copy in host memory, from which
    vLLM reloads layer by layer. With `in_place`, weights that it never repacks are just written.
    """

    def __init__(self, model: Any, model_config: Any, device: Any, options: Options) -> None:
        self._model, self._config, self._device, self.options = model, model_config, device, options
        self.version: int | None = None
        self.is_unfinished = False
        """Whether the engine has its version, but may also have caches from before it."""
        direct = getattr(reload, "direct", None)
        self._is_direct = bool(direct and direct.reloads_directly(model))
        self._is_in_place = options.in_place and not self._is_direct
        if self._is_in_place and (layer := first_processed_layer(model)):
            logger.warning("vLLM processes the weights of %s, so in_place is ignored", layer)
            self._is_in_place = False
        self._loader, self._is_open = loader_of(model), False
        dst: Any = self._loader
        parameters = model.named_parameters()
        if not self._is_in_place:
            # Until a direct reload begins, the loader is traced on a copy that is never touched.
            self._staging = Staging(model, self._loader, None if self._is_direct else device)
            dst, parameters = self.load_weights, self._staging.parameters.items()
        self._destination = LoaderDestination(dst, self._begin, self._finish)
        self.subscriber = options.subscriber(self._destination, parameters)
        self._check_what_is_kept()

    @property
    def is_spoiled(self) -> bool:
        """Whether an update has begun and not ended. It outlasts this object, in the model."""
        return bool(vars(self._model).get("shardplan_is_spoiled"))

    @is_spoiled.setter
    def is_spoiled(self, value: bool) -> None:
        self._model.shardplan_is_spoiled = value

    def load_weights(self, pairs: Iterable[tuple[str, Tensor]]) -> Any:
        return (self._loader if self._is_open else self._staging.load_weights)(pairs)

    def named_parameters(self, remove_duplicate: bool = False) -> Iterable[tuple[str, Tensor]]:
        """List what a pull must fill."""
        listed = self._staging.parameters
        if self._is_open:  # vLLM may have added parameters that it derives from the others
            own = dict(self._model.named_parameters(remove_duplicate=False))
            return [(name, own[name]) for name in listed if name in own]
        return listed.items()

    def _check_what_is_kept(self) -> None:
        if not (self._is_in_place or self._is_direct):
            self._staging.kept_layers(self._destination.unwritten)
        for kept in self._destination.unwritten if self._is_direct else ():
            parameter = self._staging.parameters.get(kept.names[0])
            if parameter is None or not (_is_optional(parameter) or is_padding(parameter, kept)):
                raise ShardplanError(
                    f"vLLM's direct reload needs every weight, but {kept.names[0]!r} has no "
                    "source; publish it, or set VLLM_RELOAD_MODE=layerwise."
                )

    def pull(self, version: int | None, timeout: float | None) -> None:
        """Update the model, and raise if no version comes in time."""
        try:
            if (pulled := self.subscriber.pull(version, timeout)) is None:
                raise PullError.of("No such version has come in time; publish it first.", False)
        except PullError as error:
            self.is_spoiled |= error.mixed and self._is_in_place
            state = SPOILED if self.is_spoiled else "The engine's weights are unchanged."
            raise ShardplanError(f"{error.cause} {state}") from error
        finally:
            self._is_open = False
        self.version, self.is_spoiled = pulled, False

    def _begin(self) -> None:
        """Start a direct reload, once the version is pinned. A failure is raised on all ranks."""
        self._check_what_is_kept()
        if self._is_direct and not self._is_open:
            self.is_spoiled = self._is_open = True
            reload.start_reload(self._model)

    def _finish(self) -> None:
        """Have vLLM process the new weights. A failure here is raised on all ranks."""
        if self._is_direct:
            reload.finish_reload(self._model, self._config, self._device)
        elif not self._is_in_place:
            self._check_what_is_kept()
            self.is_spoiled = True
            self._staging.apply(self._config, self._destination.unwritten)
        synchronize([self._device])

    def close(self) -> None:
        self.subscriber.close()
