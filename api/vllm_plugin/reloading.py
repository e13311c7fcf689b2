"""Pulls versions into a model that vLLM has loaded, and may have repacked for its kernels."""

import logging
import time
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
from ..transfer.publishing.snapshots import synchronize
from ..transfer.publishing.subscriber import PullError, Subscriber
from ..types import Loader
from .layerwise import Staging, first_processed_layer
from .updating import SPOILED

logger = logging.getLogger("shardplan")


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

    def subscriber(self, dst: Any) -> Subscriber:
        arguments = {name: value for name, value in vars(self).items() if name != "in_place"}
        return Subscriber(dst, group=engine_group().cpu_group, **arguments)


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
        self.is_spoiled = False
        direct = getattr(reload, "direct", None)
        self._is_direct = bool(direct and direct.reloads_directly(model))
        self._is_in_place = options.in_place and not self._is_direct
        if self._is_in_place and (layer := first_processed_layer(model)):
            logger.warning("vLLM processes the weights of %s, so in_place is ignored", layer)
            self._is_in_place = False
        self._loader, self._is_open = loader_of(model), False
        dst: Any = self._loader
        if not self._is_in_place:
            # Until a direct reload begins, the loader is traced on a copy that is never touched.
            self._staging = Staging(model, self._loader, None if self._is_direct else device)
            dst = self.load_weights
        self._destination = LoaderDestination(dst, then=self._finish)
        self._subscriber = options.subscriber(self._destination)
        self._answered = time.monotonic()
        self._check_what_is_kept()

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
        kept = list(self._destination.unwritten)
        if kept and self._is_direct:
            raise ShardplanError(
                f"vLLM's direct reload needs every weight, but {kept[0].names[0]!r} has no source; "
                "publish it, or set VLLM_RELOAD_MODE=layerwise."
            )
        if not self._is_in_place:
            self._staging.kept_layers(kept)

    def poll(self, version: int | None) -> int | None:
        """Return the version that a pull would get at once, or None."""
        found = self._subscriber.poll(version)
        if self._subscriber.is_connected:
            self._answered = time.monotonic()
        elif time.monotonic() - self._answered > self.options.timeout:
            self._answered = time.monotonic()
            raise ShardplanError(f"No publisher answers at {self.options.address}; start one.")
        return found

    def pull(self, version: int | None, timeout: float | None) -> None:
        """Update the model, and raise if no version comes in time."""
        pulled = None
        try:
            if not self._is_direct:
                pulled = self._subscriber.pull(version, timeout)
            elif self._subscriber.poll(version, timeout) is not None:
                self._check_what_is_kept()
                self.is_spoiled = self._is_open = True
                reload.start_reload(self._model)
                pulled = self._subscriber.pull(version, self.options.timeout)
            if pulled is None:
                raise ShardplanError("No such version has come in time; publish it first.")
        except Exception as error:
            is_mixed = isinstance(error, PullError) and error.mixed
            self.is_spoiled |= is_mixed and self._is_in_place
            cause = error.cause if isinstance(error, PullError) else error
            state = SPOILED if self.is_spoiled else "The engine's weights are unchanged."
            raise ShardplanError(f"{cause} {state}") from error
        finally:
            self._is_open = False
        self.version, self.is_spoiled = pulled, False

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
        self._subscriber.close()
