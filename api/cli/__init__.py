"""The shardplan command."""

import sys
import warnings

from ..ir.errors import ShardplanError
from ..views.units import printable
from .commands import app


def main() -> None:
    """Run the command, printing each distinct warning and any user error as a single line."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        line = " ".join(printable(str(message)).split())
        if line not in shown:
            shown.add(line)
            print(f"Warning: {line}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(prog_name="shardplan")
    except ShardplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
