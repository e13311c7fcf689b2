"""The errors that shardplan raises, and the checks on numbers that callers share."""

import difflib
import inspect
import operator
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any


class ShardplanError(Exception):
    """Base of every error that shardplan raises."""


class LimitError(ShardplanError):
    """A problem is larger than one of the limits in ir/limits.py allows."""


class PeerError(ShardplanError, RuntimeError):
    """Communication with another rank failed. Like torch's and MPI's, it is a RuntimeError."""

    lost: tuple[int, ...] = ()
    """The ranks that could not be reached, where the transport can tell."""
    complete: tuple[str, ...] = ()
    """The tensors whose destinations on this rank were written in full."""
    ran_to_the_end = False
    """Whether this rank still completed all its calls with the surviving peers."""

    @classmethod
    def during(
        cls, rank: int, what: str, cause: BaseException, lost: Sequence[int] = (), outcome: str = ""
    ) -> "PeerError":
        """Build the error for a failure in the operation `what`. `outcome` is an extra sentence."""
        who = f": rank{'s' * (len(lost) > 1)} {brief(list(lost))[1:-1]}" if lost else ""
        error = cls(
            f"Rank {rank} lost a peer in {what}{who} ({cause}).{outcome} Check that every rank is "
            "alive and makes this call, and start a new process group."
        )
        error.lost = tuple(lost)
        return error


_MOST_ENTRIES = 2**20
_OUR_CALLERS = ("shardplan.", "torch._dynamo.")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = _SHORT.maxtuple = 12


def brief(value: object) -> str:
    """Return a repr short enough to quote in one sentence."""
    return _SHORT.repr(value)


def on_rank(rank: int, fault: str) -> ShardplanError:
    """Return an error that names the rank on which it arose, for every rank to raise."""
    return ShardplanError(fault if fault.startswith("Rank") else f"On rank {rank}: {fault}")


def warn(message: str) -> None:
    """Warn at the first line of the call stack that lies outside shardplan."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_OUR_CALLERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class about:
    """A context manager that prefixes any ShardplanError raised inside it with `subject`.

    The `quoted` values fill the {} in `subject`. They are formatted only if there is an error,
    because this is entered for every tensor.
    """

    def __init__(self, subject: str, *quoted: object) -> None:
        self._subject, self._quoted = subject, quoted

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ShardplanError):
            quoted = list(map(brief, self._quoted))
            error.args = (f"{self._subject.format(*quoted) if quoted else self._subject}: {error}",)
            raise error from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' (did you mean X?)' where a choice is close to the word."""
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" (did you mean {spellings[close[0]]}?)" if close else ""


def whole_number(value: Any, what: str, least: int = 0) -> int:
    """Return `value` as an int of at least `least`, or raise an error that calls it `what`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise ShardplanError(
            f"{what} is {brief(value)}, but must be a whole number of at least {least}."
        )
    return number


def whole_numbers(values: Any, what: str, least: int = 0) -> tuple[int, ...]:
    """Return a sequence as a tuple of ints of at least `least`, or raise an error about `what`."""
    try:
        entries = (
            None
            if isinstance(values, str | bytes | set | dict)
            else list(islice(values, _MOST_ENTRIES + 1))
        )
    except TypeError:
        entries = None
    if entries is None:
        raise ShardplanError(
            f"{what} is {brief(values)}, which is not a sequence; write it like (4,) or (4, 2)."
        )
    if len(entries) > _MOST_ENTRIES:
        raise LimitError(f"{what} has entries above the limit of {_MOST_ENTRIES:,}; list fewer.")
    if set(map(type, entries)) <= {int} and min(entries, default=least) >= least:
        return tuple(entries)
    entry = f"An entry of {what[0].lower()}{what[1:]} {brief(values)}"
    return tuple(whole_number(value, entry, least) for value in entries)
