"""Flattens what a caller passes as an end into values by name."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ..ir.errors import ShardplanError, brief
from ..types import Convert, Converted
from .conversions import after, under
from .entries import Side, is_module
from .values import Slot, is_plain

if TYPE_CHECKING:
    from torch.nn import Module

    from .optimizers import OptimizerState


def _is_optimizer(given: object) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].optim.Optimizer)


def _is_stateful(given: object) -> bool:
    return hasattr(given, "state_dict") and hasattr(given, "load_state_dict")


def is_loader(given: Any) -> bool:
    """Tell a function that takes tensors from one that lists them, which needs no argument."""
    if not callable(given) or is_module(given):
        return False
    if getattr(getattr(given, "func", given), "__name__", "") == "state_dict":
        return False
    try:
        signature = inspect.signature(given)
        signature.bind()
    except (TypeError, ValueError):
        return True
    return any(one.kind == one.VAR_POSITIONAL for one in signature.parameters.values())


class Listing:
    """The parts of an end. The names of nested parts are joined with dots.

    A mapping's tensors are taken once. Modules, optimizers and functions are asked each time.
    """

    def __init__(self, given: Any, side: Side, *, is_nested: bool = False) -> None:
        self._is_nested = is_nested
        self.side, self.given = side, given
        while isinstance(self.given, Converted):
            self.given = self.given.end
        self.fixed: dict[str, Any] = {}
        self.modules: dict[str, Module] = {}
        self.optimizers: dict[str, OptimizerState] = {}
        self.conversions: dict[str, Convert] = {}
        """The outermost conversion of each part that has one, by that part's prefix."""
        self.functions: list[Convert] = []
        """All the functions that were given to `converted`."""
        self.temporary: set[str] = set()
        """The names of the values that functions have returned."""
        self._parts: list[tuple[str, Callable[[], dict[str, Any]]]] = []
        self._states: dict[str, tuple[Any, Any]] = {}
        self._nesting: dict[str, bool] = {}
        self._add(given, "")

    @property
    def is_live(self) -> bool:
        """Whether `values` may give other tensors each time."""
        return bool(self._parts)

    def values(self) -> dict[str, Any]:
        """Return each tensor, pair, or `Slot` of a plain value."""
        values = dict(self.fixed)
        for prefix, part in self._parts:
            for name, value in part().items():
                self._put(values, prefix + name, value)
        return values

    def nesting(self) -> dict[str, bool]:
        """Return the prefix of each nested part, with whether that part is a list."""
        own = ((prefix, optimizer.nesting()) for prefix, optimizer in self.optimizers.items())
        return self._nesting | {p + name: one for p, parts in own for name, one in parts.items()}

    def last_steps(self) -> list[Callable[[], Any]]:
        """Return the calls that hand what a run has written to parts that do not have it yet."""
        loads = [partial(owner.load_state_dict, state) for owner, state in self._states.values()]
        return [*(optimizer.finish for optimizer in self.optimizers.values()), *loads]

    def _add(self, given: Any, prefix: str) -> None:
        if isinstance(given, Converted):
            self._add(given.end, prefix)
            inner = under(prefix, self.conversions)
            for name in inner:
                del self.conversions[prefix + name]
            self.conversions[prefix] = after(inner, given.convert)
            self.functions.append(given.convert)
        elif is_module(given):
            from .modules import tensors_of

            self.modules[prefix] = given
            self._parts.append((prefix, partial(tensors_of, given, self.side)))
        elif _is_optimizer(given):
            from .optimizers import OptimizerState

            if type(given).state_dict is not sys.modules["torch"].optim.Optimizer.state_dict:
                raise ShardplanError(
                    f"{type(given).__name__} in {self.side} keeps its state in a way of its own; "
                    "pass the optimizer that it wraps, or the tensors of that state."
                )
            self.optimizers[prefix] = OptimizerState(given, self.modules, self.side == "src")
            self._parts.append((prefix, self.optimizers[prefix].values))
        elif _is_stateful(given):
            self._parts.append((prefix, partial(self._state_of, given, prefix)))
        elif callable(given) and (self.side == "src" or not is_loader(given)):
            self._parts.append((prefix, partial(self._results_of, given, prefix)))
        else:
            self._add_items(self._as_mapping(given), prefix)

    def _as_mapping(self, given: Any) -> Any:
        if isinstance(given, Mapping):
            return given
        if isinstance(given, str | os.PathLike):
            raise ShardplanError(f"{self.side} is the path {brief(given)}; read it with load().")
        if callable(given):
            raise ShardplanError(
                "A loader can only be all of dst; convert the source, or call your conversion in "
                "the loader."
            )
        # torch's own generators change nothing, and checking them would make the host wait.
        is_torchs = getattr(given, "__qualname__", "").startswith("Module.named_")
        if isinstance(given, Iterator) and "torch" in sys.modules and not is_torchs:
            from .staleness import drained

            given = drained(given, self.side)
        try:
            return MappingProxyType(dict(() if given is None else given))
        except (TypeError, ValueError, RuntimeError):
            raise ShardplanError(
                f"{self.side} is {brief(given)}, which is not a mapping; pass {{name: tensor}} "
                "or a module."
            ) from None

    def _add_items(self, container: Any, prefix: str) -> None:
        items = container.items() if isinstance(container, Mapping) else enumerate(container)
        for key, value in items:
            # At the top, a list of tensors is one tensor's shards.
            is_part = _is_part(value) or ((self._is_nested or prefix != "") and _are_tensors(value))
            if not isinstance(key, str) and not (isinstance(key, int) and (prefix or is_part)):
                raise ShardplanError(
                    f"The name {brief(key)} in {self.side} is not a string; use str()."
                )
            name = f"{prefix}{key}"
            if is_part:
                self._nesting[f"{name}."] = isinstance(value, list)
            if is_part and isinstance(value, list):
                self._add_items(value, f"{name}.")
            elif is_part:
                self._add(value, f"{name}.")
            elif not is_plain(value) or _is_pair(value):
                self._put(self.fixed, name, value)
            elif self.side == "dst" and not isinstance(container, MutableMapping | list):
                raise _cannot_be_set(name)
            else:
                self._put(self.fixed, name, Slot(container, key))

    def _put(self, values: dict[str, Any], name: str, value: Any) -> None:
        if name in values:
            raise ShardplanError(f"{self.side} has two values named {brief(name)}; rename one.")
        values[name] = value

    def _flat(self, given: Any, prefix: str, *, is_nested: bool) -> dict[str, Any]:
        inner = Listing(given, self.side, is_nested=is_nested)
        if inner.conversions or inner.optimizers:
            raise ShardplanError(
                f"A function in {self.side} returns an optimizer or the result of converted(); "
                "pass that itself, and not from a function."
            )
        values = inner.values()
        self._nesting |= {prefix + name: is_list for name, is_list in inner.nesting().items()}
        self.temporary.update(prefix + name for name in values)
        return values

    def _results_of(self, function: Callable[[], Any], prefix: str) -> dict[str, Any]:
        values = self._flat(function(), prefix, is_nested=bool(prefix))
        for name, value in values.items() if self.side == "dst" else ():
            if isinstance(value, Slot):
                raise _cannot_be_set(prefix + name)
        return values

    def _state_of(self, owner: Any, prefix: str) -> dict[str, Any]:
        state = owner.state_dict()
        self._states[prefix] = owner, state
        return self._flat(state, prefix, is_nested=True)


def path_in(nesting: Mapping[str, bool], name: str) -> tuple[str | int, ...]:
    """Return the keys that a name was joined from."""
    ends = (at + 1 for at, letter in enumerate(name) if letter == ".")
    edges = [0, *(end for end in ends if name[:end] in nesting)]
    keys = [name[start : stop - 1] for start, stop in pairwise([*edges, len(name) + 1])]
    pairs = zip(edges, keys, strict=True)
    return tuple(int(key) if nesting.get(name[:at]) and key.isdigit() else key for at, key in pairs)


def _is_part(value: Any) -> bool:
    """Tell whether a value in a mapping has names of its own."""
    if hasattr(value, "shape"):
        return False
    if isinstance(value, list):
        return bool(value) and all(map(_is_part, value))
    return isinstance(value, Mapping | Converted) or callable(value) or _is_stateful(value)


def _are_tensors(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(hasattr(one, "__torch_function__") for one in value)


def _is_pair(value: Any) -> bool:
    """Tell no shard with its boxes, which is made of plain values too, from a plain value."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return value[0] in (None, [], ()) and isinstance(value[1], tuple | list | None)


def _cannot_be_set(name: str) -> ShardplanError:
    return ShardplanError(
        f"{brief(name)} of dst is a plain value in a copy, so writing it would change nothing; "
        "pass its owner, such as the optimizer, or a dict that you keep."
    )
