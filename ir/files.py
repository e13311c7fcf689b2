"""Reading and writing users' files, with errors that name the file and the cause."""

import json
import os
import shutil
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .errors import ShardplanError, about, brief
from .limits import MAX_FILE_BYTES, at_most

PathLike = str | os.PathLike[str]


@contextmanager
def reading(path: PathLike) -> Iterator[bytes]:
    """Yield a file's bytes, and prefix errors raised inside the block with its name."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShardplanError(
            f"{str(path)!r} cannot be read ({error.strerror}); check the path."
        ) from None
    with about(repr(str(path))):
        at_most(
            len(content), MAX_FILE_BYTES, "The size in bytes", "check that it is the right file"
        )
        yield content


def check_suffix(path: PathLike | None, *suffixes: str) -> None:
    """Refuse to write to a name that has a suffix other than these, as it means another format."""
    if path is not None and Path(path).suffix.lower() not in ("", *suffixes):
        raise ShardplanError(
            f"The name {str(path)!r} is for another format; end it in {' or '.join(suffixes)}."
        )


def write(path: PathLike, text: str) -> None:
    """Write a file atomically: an existing one is replaced only once the new one is complete."""
    content = text.encode()
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)  # such as /dev/stdout
            return
        final = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".shardplan-", dir=final.parent) as folder:
            with (staged := Path(folder, final.name)).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                final.open("ab").close()  # a read-only file is not to be replaced
                shutil.copymode(final, staged)
            os.replace(staged, final)
    except OSError as error:
        raise ShardplanError(
            f"{str(path)!r} cannot be written ({error.strerror}); name a file in a writable folder."
        ) from None


def parse_json(content: str | bytes, what: str, remedy: str) -> Any:
    """Parse JSON, refusing repeated keys. An error names the `what` and suggests the `remedy`."""
    try:
        # From bytes, json reads every Unicode encoding, with or without a byte order mark.
        raw = content.encode() if isinstance(content, str) else content
        return json.loads(raw, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ShardplanError(f"The {what} is not valid JSON ({error}); {remedy}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {brief(twice)} is given twice")
    return data


def is_json(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".json"


@contextmanager
def unless_yaml(path: PathLike, what: str) -> Iterator[None]:
    """Replace a syntax error in a .yaml or .yml file by an error that YAML is not supported."""
    try:
        yield
    except ShardplanError:
        if Path(path).suffix.lower() not in (".yaml", ".yml"):
            raise
        raise ShardplanError(
            f"The {what} is YAML, which shardplan does not read; write the same keys as TOML or "
            "JSON, in a file whose name ends in .toml or .json."
        ) from None


def parse_data(path: PathLike, content: bytes, what: str) -> Any:
    """Parse JSON if the name ends in .json, and TOML otherwise."""
    if is_json(path):
        return parse_json(content, what, "correct the file")
    with unless_yaml(path, what):
        try:
            return tomllib.loads(content.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ShardplanError(
                f"The {what} is not valid TOML in UTF-8 ({error}); correct the file."
            ) from None


def check_version(data: Any, what: str, newest: int) -> None:
    """Refuse a file whose format version is not one from 1 to `newest`."""
    version = data.get("format_version", newest) if isinstance(data, dict) else newest
    if not any(version in (known, str(known)) for known in range(1, newest + 1)):
        raise ShardplanError(
            f"The {what} has format version {brief(version)}, but this shardplan reads only "
            f"up to version {newest}; upgrade shardplan."
        )


def first_fault(error: ValidationError, what: str, remedy: str, skip: int = 0) -> ShardplanError:
    """Turn pydantic's errors into one sentence, about an unknown field if there is one.

    `skip` is the number of leading parts to drop from the field's path.
    """
    unknown = ("extra_forbidden", "unexpected_keyword_argument")
    fault = min(error.errors(), key=lambda fault: fault["type"] not in unknown)
    path = fault["loc"][skip:]
    where = brief(".".join(map(str, path))) if path else "its top level"
    if fault["type"] == "missing":
        return ShardplanError(f"The {what} lacks {where}; {remedy}.")
    if fault["type"] in unknown:
        return ShardplanError(f"The {what} has the unknown field {where}; {remedy}.")
    cause = (fault["msg"][0].lower() + fault["msg"][1:]).partition(" or instance of")[0]
    return ShardplanError(
        f"The {what} is wrong at {where}, which is {brief(fault['input'])} ({cause}); {remedy}."
    )
