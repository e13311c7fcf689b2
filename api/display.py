"""Lets layouts and plans display themselves in a notebook. The views load on first use."""

from typing import Any

from .ir.layout.layout import Layout
from .ir.plan import Plan


def attach_display(cls: Any) -> None:
    """Give a class IPython's display methods. They import the views when first called."""
    cls._repr_html_, cls._repr_pretty_ = _as_html, _as_pretty_text


def _as_html(shown: Layout | Plan) -> str:
    from .views.documents import as_html

    return as_html(shown)


def _as_pretty_text(shown: Layout | Plan, printer: Any, cycle: bool) -> None:
    from .views.documents import as_text

    printer.text(as_text(shown))
