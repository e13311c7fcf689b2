"""The shardplan command."""

import sys

from ..ir.errors import ShardplanError
from .commands import app


def main() -> None:
    try:
        app(prog_name="shardplan")
    except ShardplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
