"""Shows plans and layouts. The views and their optional packages are imported on first use."""

from importlib import import_module
from typing import Any

from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from .units import counted, duration, size


def attach_display() -> None:
    """Make layouts and plans readable in `print` and IPython. The views load when first called."""
    for cls in (Layout, Plan):
        cls._repr_html_, cls._repr_pretty_ = _as_html, _as_pretty_text  # type: ignore[union-attr]
    Plan.__repr__, Plan.__str__ = _as_one_line, _as_report  # type: ignore[method-assign,assignment]


def _as_one_line(plan: Plan) -> str:
    parts = f"{counted(len(plan.tensors), 'tensor')} in {counted(len(plan.steps), 'step')}"
    cost = f"{size(plan.cost.total_bytes)} sent, {duration(plan.cost.seconds)} predicted"
    return f"<Plan of {parts}: {cost}>"


def _as_report(plan: Plan) -> str:
    from .documents import as_text

    try:
        return as_text(plan)
    except ShardplanError as error:  # a report verifies the plan, but printing must not raise
        return f"{plan!r}\n{error}"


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
