"""Lets layouts and plans display themselves in a notebook. The views load on first use."""

from typing import Any


class Displayed:
    def _repr_html_(self: Any) -> str:
        from ..views.notebook import as_html

        return as_html(self)

    def _repr_pretty_(self: Any, printer: Any, cycle: bool) -> None:
        from ..views.notebook import as_text

        printer.text(as_text(self))
