"""Shows plans and layouts. The views and their optional packages are imported on first use."""

from importlib import import_module
from typing import Any

from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout
from ..ir.plan import Plan


def attach_display(cls: Any) -> None:
    """Give a class IPython's display methods. They import the views when first called."""
    cls._repr_html_, cls._repr_pretty_ = _as_html, _as_pretty_text


def _as_html(shown: Layout | Plan) -> str:
    from .documents import as_html

    return as_html(shown)


def _as_pretty_text(shown: Layout | Plan, printer: Any, cycle: bool) -> None:
    from .documents import as_text

    printer.text(as_text(shown))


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
