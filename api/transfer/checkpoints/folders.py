"""Replaces the checkpoint in a folder so that, at any moment, the old or the new one is whole.

A save writes into a hidden folder inside. Its data files then move in under names that the old
checkpoint does not use, and one more rename or unlink commits it. During the commit, files of
both may be there, and readers take the first of `MARKS` that exists.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...ir.errors import ShardplanError, brief

METADATA, SINGLE, INDEX = MARKS = ".metadata", "model.safetensors", "model.safetensors.index.json"
CONFIG = "config.json"
_HIDDEN, _COMMITTING = ".shardplan-saving-", "committing"
# A configuration that was written apart from the weights may lack these.
_ADDED_ON_SAVING = ("architectures", "dtype", "transformers_version")
_TAG = r"-[0-9a-f]{8}"
SAFETENSORS = re.compile(rf"(shard-\d+-)?model(-\d+-of-\d+({_TAG})?)?\.safetensors(\.index\.json)?")
TAGGED = re.compile(rf"model-\d+-of-\d+{_TAG}\.safetensors")
"""A shard that is part of a checkpoint only if the index lists it."""
_DCP = re.compile(rf"(__\d+)?\.metadata|__\d+_\d+({_TAG})?\.distcp")


def is_being_saved(folder: Path) -> bool:
    """Tell whether a commit in a folder is under way, or has been cut short."""
    return any(folder.glob(f"{_HIDDEN}*/{_COMMITTING}"))


def _listed_in_index(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return {file for file in files if file.endswith(".safetensors") and os.sep not in file}
    return set()


def _differs(path: Path, text: str) -> bool:
    """Tell whether a file exists, and is another configuration than this one."""
    if not path.exists():
        return False
    new = json.loads(text)
    with suppress(ValueError, TypeError):
        added = {key: new[key] for key in _ADDED_ON_SAVING if key in new}
        return bool(added | json.loads(path.read_bytes()) != new)
    return True


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Replacement:
    """The first rank's view of one save. `only` names a file that is the whole checkpoint."""

    def __init__(
        self, folder: Path, only: str | None, extras: Mapping[str, str], overwrite: bool
    ) -> None:
        """`extras` has the text of further files, such as a configuration."""
        self._folder = folder
        self._made = [one for one in (folder, *folder.parents) if not one.exists()]
        names = set(os.listdir(folder)) if folder.exists() else set()
        listed = _listed_in_index(folder)
        own = {n for n in names if n in listed or SAFETENSORS.fullmatch(n) or _DCP.fullmatch(n)}
        self.old = names & {only} if only else own
        """The files of the checkpoint that is there."""
        prefix = f".shardplan-{only}-" if only else _HIDDEN
        self._earlier = [folder / name for name in names if name.startswith(prefix)]
        # A first commit that was cut short has left data files, or an index whose rest is hidden.
        hidden = {file for earlier in self._earlier for file in earlier.iterdir()}
        is_data = all(TAGGED.fullmatch(n) or n.endswith(".distcp") for n in self.old)
        waits = listed - names and listed - names <= {file.name for file in hidden}
        is_void = is_being_saved(folder) and (is_data or (waits and not {METADATA, SINGLE} & names))
        self._has_other_config = CONFIG in extras and _differs(folder / CONFIG, extras[CONFIG])
        if not overwrite and ((self.old and not is_void) or self._has_other_config):
            what = "a checkpoint" if self.old and not is_void else "another configuration"
            raise ShardplanError(
                f"{str(folder)!r} has {what}, {brief(sorted(self.old) or [CONFIG])[1:-1]}; name "
                "another place, or ask to overwrite it."
            )
        if is_void:
            self._remove(self.old)
            self.old = set()
        self._extras = {n: text for n, text in extras.items() if overwrite or n not in names}
        self.tag = secrets.token_hex(4)
        self.hidden = folder / f"{prefix}{self.tag}"
        self.hidden.mkdir(parents=True)
        for file in (file for file in hidden if file.name != _COMMITTING):
            file.unlink()

    def prepare_commit(self, mark: str) -> None:
        """Write the last files, after which a commit needs no more room on the disk."""
        for name, text in {**self._extras, _COMMITTING: ""}.items():
            (self.hidden / name).write_text(text, encoding="utf-8")
        for name in (mark, *self._extras, "", os.pardir):
            sync(self.hidden / name)

    def commit(self, data: Sequence[str], mark: str) -> None:
        """Move the new files in, and remove the old ones. Readers look for the file `mark`."""
        self._move_in([] if mark == INDEX and not self.old else data)
        if self._has_other_config:  # with no configuration, no reader can pair it with new weights
            os.replace(self._folder / CONFIG, self.hidden / f"old-{CONFIG}")
        self._move_in([mark])
        # With its index first, no reader takes some shards of a first checkpoint for all of them.
        self._move_in(data if mark == INDEX and not self.old else [])
        self._remove(self.old & set(MARKS) - {mark})
        self._move_in(list(self._extras))
        self._remove(self.old - {*MARKS, mark, *data})
        for hidden in (*self._earlier, self.hidden):
            shutil.rmtree(hidden)
        for made in self._made:
            sync(made.resolve().parent)

    def _move_in(self, names: Sequence[str]) -> None:
        for name in names:
            os.replace(self.hidden / name, self._folder / name)
        if names:
            sync(self._folder)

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
