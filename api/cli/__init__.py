"""The shardplan command."""

import sys

from ..ir.errors import ShardplanError
from .commands import app


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="shardplan")
    except ShardplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
