"""The commands `convert` and `diff`. They load torch only when they run."""

import json
import math
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..ir.errors import ShardplanError, brief
from ..transfer.checkpoints import open_checkpoint
from ..transfer.checkpoints.files import OpenFiles
from ..transfer.conversions import converted
from ..views.names import matching
from ..views.units import counted, printable, size
from . import options

if TYPE_CHECKING:
    from ..transfer.checkpoints.differences import Difference

Stored = Annotated[Path, typer.Argument(help="A DCP folder, or safetensors.", show_default=False)]
_LISTED = 40


class Format(StrEnum):
    safetensors = "safetensors"
    dcp = "dcp"


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Show progress in bytes on standard error, if that is a terminal."""
    columns = BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def convert(
    src: Stored,
    dst: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.safetensors,
    dtype: Annotated[str | None, typer.Option(help="Cast the weights, as in bf16.")] = None,
    tensor: Annotated[
        list[str] | None, typer.Option(help="Take only these, as in 'model.*'. May be repeated.")
    ] = None,
    through: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="A conversion to apply first.")
    ] = None,
    max_file_size: Annotated[str, typer.Option(help="For safetensors.")] = "5GB",
    memory_limit: Annotated[str | None, typer.Option(help="As in 128MiB.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", "--force", help="Replace a checkpoint in DST.")
    ] = False,
) -> None:
    """Write a checkpoint in another format, in one process and in little memory."""
    from ..transfer.checkpoints.saving import save_with_progress

    source: Any = src if through is None else converted(src, _function(through))
    if tensor:
        with closing(OpenFiles()) as files:
            names = list(open_checkpoint(source, files).catalog)
        picked = set().union(*(matching(names, query, "checkpoint") for query in tensor))
        source = converted(source, lambda given: {n: t for n, t in given.items() if n in picked})
    with _progress_bar() as on_progress:
        asked = format.value, dtype, None, max_file_size, memory_limit, overwrite
        try:
            contents = save_with_progress(dst, source, None, *asked, on_progress)
        except ShardplanError as error:
            raise ShardplanError(str(error).removeprefix("On rank 0: ")) from None
    whole = size(sum(contents.sizes().values()))
    print(f"Wrote {counted(len(contents.tensors), 'tensor')}, {whole}, to {printable(str(dst))}.")
    if dtype and (kept := sum(own.startswith("float8") for _, own in contents.tensors.values())):
        print(f"--dtype leaves quantised weights as they are: {counted(kept, 'tensor')}.")


def _function(name: str) -> Any:
    sys.path.insert(0, "")  # as `python -m` does
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ShardplanError(
            f"--through {brief(name)} cannot be imported ({error}); write it like rules:to_hf, for "
            "a file rules.py in this folder."
        ) from None


def diff(
    first: Stored, second: Stored, as_json: options.AsJson = False, in_full: options.InFull = False
) -> None:
    """Compare two checkpoints of any formats. The exit status is 1 if they differ."""
    from ..transfer.checkpoints.differences import differences

    with closing(OpenFiles()) as files, _progress_bar() as on_progress:
        one, other = open_checkpoint(first, files), open_checkpoint(second, files)
        found = differences(one, other, on_progress)
        files.check_unchanged(has_read=False)
    count = len(one.catalog.keys() | other.catalog.keys())
    if as_json:
        listed = [_as_json(difference) for difference in found]
        print(json.dumps({"equal": not found, "names": count, "differences": listed}, indent=1))
    else:
        for difference in found if in_full else found[:_LISTED]:
            print(printable(f"{difference.name}: {_in_words(difference, first, second)}"))
        hint = "" if in_full or len(found) <= _LISTED else "; --all lists them"
        print(f"Differences in {len(found):,} of {counted(count, 'name')}{hint}.")
    raise typer.Exit(int(bool(found)))


def _as_json(difference: "Difference") -> dict[str, Any]:
    fields = {key: value for key, value in difference._asdict().items() if value is not None}
    return fields | ({"largest": None} if difference.largest == math.inf else {})


def _in_words(difference: "Difference", *paths: Path) -> str:
    _, kind, first, second, elements, differing, largest = difference
    if kind == "missing":
        return f"only in {paths[bool(second)]}"
    gap = (
        f"{differing:,} of {elements:,} elements differ, by up to {largest:.3g}"
        if differing
        else ""
    )
    if kind == "values":
        return gap
    both = f"{kind} {first} against {second}"
    return f"{both}, and {gap or 'equal values'}" if kind == "dtype" else both
