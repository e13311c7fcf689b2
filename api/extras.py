"""Optional packages, and the command that installs them."""

from importlib import import_module
from typing import Any

from .ir.errors import ShardplanError


class MissingExtra(ShardplanError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional module, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs {module.partition('.')[0]}; in a clone of shardplan, "
            f"run: pip install '.[{extra}]'"
        ) from error
