"""Lists an optimizer's state under the names that torch's checkpoints give it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..executor.arrays.torch import torch_dtype
from ..ir.errors import ShardplanError, brief
from ..pytorch.private.fsdp import is_flattened
from .catalog import TensorInfo
from .conversions import under
from .modules import parameter_names
from .values import Slot

_LISTS_OF_NAMES = ("params", "param_names")


class OptimizerState:
    """An optimizer's state by the names of its parameters, and its groups' options by number.

    Parameters are named by the `modules` that have them, else by the optimizer, else by position.
    """

    def __init__(self, optimizer: Any, modules: Mapping[str, nn.Module], is_source: bool) -> None:
        self._optimizer, self._modules, self._is_source = optimizer, modules, is_source
        self._is_by_position = False
        self._new_state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._new_options: dict[int, dict[str, Any]] = defaultdict(dict)

    def _names(self) -> dict[Tensor, str]:
        groups = self._optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        if any(map(is_flattened, parameters)):
            raise ShardplanError(
                "The optimizer's parameters are FSDP1's flat ones; pass what FSDP's "
                "optim_state_dict gives."
            )
        if self._is_by_position:
            return {parameter: str(number) for number, parameter in enumerate(parameters)}
        own = [name for group in groups for name in group.get("param_names", ())]
        names = dict(zip(parameters, own or map(str, range(len(parameters))), strict=True))
        by_module = {
            prefix: {one: name for one, name in parameter_names(module).items() if one in names}
            for prefix, module in self._modules.items()
        }
        several = sum(map(bool, by_module.values())) > 1
        for prefix, found in reversed(by_module.items()):
            names |= {one: prefix + name if several else name for one, name in found.items()}
        return names

    def values(self) -> dict[str, Any]:
        names, values = self._names(), dict[str, Any]()
        for parameter, name in names.items():
            for state in (self._optimizer.state.get(parameter), self._new_state.get(parameter)):
                values |= _listed(f"state.{name}.", state or {})
        for number, group in enumerate(self._optimizer.param_groups):
            prefix = f"param_groups.{number}."
            values |= _listed(prefix, group) | _listed(prefix, self._new_options[number])
            for key in (key for key in _LISTS_OF_NAMES if key in group):
                del values[prefix + key]
                if self._is_source:
                    values[prefix + key] = Slot([[names[one] for one in group["params"]]], 0)
        return values

    def nesting(self) -> dict[str, bool]:
        """Return the prefix of each nested part, with whether that part is a list."""
        parts = [f"state.{name}." for name in self._names().values()]
        parts += (f"param_groups.{number}." for number in range(len(self._optimizer.param_groups)))
        return {"param_groups.": True} | dict.fromkeys(("state.", *parts), False)

    def lists_of_names(self) -> list[str]:
        """Name the values that only say which parameters a group has. No run changes those."""
        numbers = range(len(self._optimizer.param_groups))
        return [f"param_groups.{number}.{key}" for number in numbers for key in _LISTS_OF_NAMES]

    @torch.inference_mode(False)
    def expect(self, catalog: Mapping[str, TensorInfo]) -> None:
        """Make room for the state and the options that a source has, and this optimizer lacks.

        The optimizer gets them only in `finish`.
        """
        self._new_state.clear()
        # An optimizer's own state dict numbers the parameters.
        owners = {name.rpartition(".")[0] for name in under("state.", catalog)}
        self._is_by_position = bool(owners) and all(map(str.isdigit, owners))
        groups = self._optimizer.param_groups
        parameters = {f"state.{name}": parameter for parameter, name in self._names().items()}
        numbers = {f"param_groups.{number}": number for number in range(len(groups))}
        group_of = {parameter: group for group in groups for parameter in group["params"]}
        for name, info in catalog.items():
            owner, _, key = name.rpartition(".")
            parameter = parameters.get(owner)
            if parameter is not None and not self._optimizer.state.get(parameter):
                self._new_state[parameter][key] = _like(name, info, parameter, group_of[parameter])
            elif owner in numbers and info.is_value:
                number = numbers[owner]
                if key not in (*groups[number], *_LISTS_OF_NAMES):
                    self._new_options[number][key] = None

    def finish(self) -> None:
        for parameter, state in self._new_state.items():
            self._optimizer.state[parameter].update(state)
        for number, options in self._new_options.items():
            self._optimizer.param_groups[number].update(options)
        self._new_state.clear()
        self._new_options.clear()


def _listed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{prefix}{key}": value if isinstance(value, Tensor) else Slot(values, key)
        for key, value in values.items()
    }


def _like(name: str, info: TensorInfo, parameter: Tensor, group: Mapping[str, Any]) -> Any:
    """Return empty state for a parameter, where torch's optimizers would keep it."""
    dtype, is_step = torch_dtype(info.dtype), name.endswith(".step")
    if info.is_value:
        return None
    if dtype.is_floating_point and dtype.itemsize > 1 and not is_step and info.shape:
        dtype = torch.promote_types(dtype, parameter.dtype)  # a master copy is never rounded
    if info.shape == parameter.shape and not is_step:
        return torch.zeros_like(parameter, dtype=dtype)
    if not info.shape:
        is_on_device = group.get("capturable") or group.get("fused")
        return torch.zeros((), dtype=dtype, device=parameter.device if is_on_device else "cpu")
    if (
        hasattr(parameter, "device_mesh")
        or len(info.shape) != parameter.ndim
        or any(
            size not in (1, full) for size, full in zip(info.shape, parameter.shape, strict=True)
        )
    ):
        raise ShardplanError(
            f"{brief(name)} has shape {info.shape} and its parameter {tuple(parameter.shape)}; if "
            "that is right, take one step first, so that the optimizer lays out its own state."
        )
    return torch.zeros(info.shape, dtype=dtype, device=parameter.device)
