"""Replaces the checkpoint in a folder so that, at any moment, the old or the new one is whole.

A save writes into a hidden folder inside. Its data files then move in under names that the old
checkpoint does not use, and one more rename or unlink commits it. While a hidden folder is there,
files of both may be left, and readers take the first of `MARKS` that exists.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...ir.errors import ShardplanError, brief

METADATA, SINGLE, INDEX = MARKS = ".metadata", "model.safetensors", "model.safetensors.index.json"
_HIDDEN = ".shardplan-saving-"
_TAG = r"-[0-9a-f]{8}"
SAFETENSORS = re.compile(rf"(shard-\d+-)?model(-\d+-of-\d+({_TAG})?)?\.safetensors(\.index\.json)?")
TAGGED = re.compile(rf"model-\d+-of-\d+{_TAG}\.safetensors")
"""A shard that is part of a checkpoint only if the index lists it."""
_DCP = re.compile(rf"(__\d+)?\.metadata|__\d+_\d+({_TAG})?\.distcp")


def is_being_saved(folder: Path) -> bool:
    """Tell whether a save into a folder is under way, or has been cut short."""
    return any(folder.glob(f"{_HIDDEN}*"))


def _listed_in_index(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return {file for file in files if file.endswith(".safetensors") and os.sep not in file}
    return set()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Replacement:
    """The first rank's view of one save. `only` names a file that is the whole checkpoint."""

    def __init__(self, folder: Path, only: str | None, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._made = [one for one in (folder, *folder.parents) if not one.exists()]
        names = set(os.listdir(folder)) if folder.exists() else set()
        listed = _listed_in_index(folder)
        own = {n for n in names if n in listed or SAFETENSORS.fullmatch(n) or _DCP.fullmatch(n)}
        self.old = names & {only} if only else own
        """The files of the checkpoint that is there."""
        self._earlier = [] if only else list(folder.glob(f"{_HIDDEN}*"))
        # A first save that was cut short has left data files, and perhaps an index that lacks some.
        is_data = all(TAGGED.fullmatch(n) or n.endswith(".distcp") for n in self.old)
        lacks_files = not (listed <= names or {METADATA, SINGLE} & names)
        if self._earlier and (is_data or lacks_files):
            self._remove(self.old)
            self.old = set()
        if self.old and not overwrite:
            raise ShardplanError(
                f"{str(folder)!r} has a checkpoint, {brief(sorted(self.old))[1:-1]}; name another "
                "place, or ask to overwrite it."
            )
        self.tag = secrets.token_hex(4)
        self.hidden = folder / f"{'.shardplan-' if only else _HIDDEN}{self.tag}"
        self.hidden.mkdir(parents=True)
        for file in (file for earlier in self._earlier for file in earlier.iterdir()):
            file.unlink()

    def commit(self, data: Sequence[str], mark: str, extras: Sequence[str]) -> None:
        """Move the new files in, and remove the old ones. `mark` is the file that readers look for.

        `extras`, such as a configuration, replace files only if the save may overwrite.
        """
        extras = [name for name in extras if self._overwrite or not (self._folder / name).exists()]
        for name in (mark, *extras):
            sync(self.hidden / name)
        sync(self._folder)
        steps: Sequence[Sequence[str]]
        if self.old:
            steps = data, [mark], extras
        else:  # with its index first, no reader takes some of the shards for all
            steps = (extras, [mark], data) if mark == INDEX else (extras, data, [mark])
        self._made = []
        for names in steps:
            for name in names:
                os.replace(self.hidden / name, self._folder / name)
            sync(self._folder)
        self._remove(self.old - {mark, *data})
        for hidden in (*self._earlier, self.hidden):
            shutil.rmtree(hidden)
        sync(self._folder.resolve().parent)

    def _remove(self, names: set[str]) -> None:
        for some in (*({mark} for mark in MARKS), names - set(MARKS)):
            for name in names & some:
                (self._folder / name).unlink()
            if names & some:
                sync(self._folder)

    def abandon(self) -> None:
        """Remove what a save has written before its commit."""
        shutil.rmtree(self.hidden, ignore_errors=True)
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()
