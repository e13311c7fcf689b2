"""A compact form for plans of many tensors, in memory and in JSON.

Tensors or steps that differ only in name and start phase share a template, called a record. It is
a Tensor, or a Step with one move, whose tensor name is empty. A real tensor's buffers are named by
putting the tensor's name before the record's buffer names.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import (
    BaseModel,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)

from .steps import Buffer, Step, Tensor

Model = TypeVar("Model", bound=BaseModel)
_MOST_AT_ONCE = 2**13


class Use(NamedTuple):
    """One step of a plan: its record, its first phase, and the names of the tensors it moves."""

    record: Step
    start: int | None
    names: Sequence[str]


class Records:
    """A plan's tensors and steps in compact form. Each tensor is a pair of name and record."""

    def __init__(self, tensors: Sequence[tuple[str, Tensor]], steps: Sequence[Use]) -> None:
        self.tensors, self.steps = tensors, steps

    def fields(self) -> dict[str, Any]:
        """Return a plan's `tensors` and `steps`: tuples, or lazy sequences if there are many."""
        if len(self.tensors) <= _MOST_AT_ONCE:
            return dict(self.written)
        return {field: Deferred(self, field) for field in ("tensors", "steps")}

    def sample(self) -> tuple["Records", Counter[str]]:
        """Return records with one tensor from each group, and the size of each group.

        A group is the tensors that have the same record and take the same steps.
        """
        keys = {name: [id(record)] for name, record in self.tensors}
        for number, use in enumerate(self.steps):
            for name in use.names:
                keys[name].append(number)
        first: dict[tuple[int, ...], str] = {}
        counts = Counter([first.setdefault(tuple(key), name) for name, key in keys.items()])
        steps = [use._replace(names=[n for n in use.names if n in counts]) for use in self.steps]
        return Records([pair for pair in self.tensors if pair[0] in counts], steps), counts

    @cached_property
    def written(self) -> dict[str, tuple[Any, ...]]:
        """The plan's `tensors` and `steps`, expanded to tuples."""
        tensors, steps = _expand(self.tensors, self.steps)
        return {"tensors": tensors, "steps": steps}


class Deferred(Sequence[Any]):
    """A lazy tuple of a large plan's tensors or steps, expanded when an entry is first read."""

    def __init__(self, records: Records, field: str) -> None:
        self.records, self.field = records, field

    def __len__(self) -> int:
        return len(getattr(self.records, self.field))

    def __getitem__(self, index: Any) -> Any:
        return self.records.written[self.field][index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records.written[self.field])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Deferred) and self[:] == other[:]

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.field}>"


def distinct(models: Sequence[Model]) -> Iterable[Model]:
    """Return a plan's tensors or steps, or only their records if they are `Deferred`.

    Use it to look at layouts or dtypes without expanding a large plan.
    """
    if not isinstance(models, Deferred):
        return models
    records = models.records
    used = (
        [r for _, r in records.tensors]
        if models.field == "tensors"
        else [u.record for u in records.steps]
    )
    return cast(Iterable[Model], {id(record): record for record in used}.values())


def _kept(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, Deferred) else validate(value)


def _as_tuple(value, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
    # With a return type, pydantic would take that for the field's schema.
    return serialize(value[:])


MAY_BE_DEFERRED = WrapValidator(_kept), WrapSerializer(_as_tuple)


def _expand(
    tensors: Iterable[tuple[str, Tensor]], steps: Iterable[Use]
) -> tuple[tuple[Tensor, ...], tuple[Step, ...]]:
    """Build every Tensor and Step from its record. Steps that share a buffer share its object."""
    made: dict[int, _Buffers] = {}

    def buffers(record: Buffer) -> _Buffers:
        return made.get(id(record)) or made.setdefault(id(record), _Buffers(record))

    def tensor(name: str, record: Tensor) -> Tensor:
        source, target = buffers(record.source)[name], buffers(record.target)[name]
        return changed(record, {"name": name, "source": source, "target": target})

    def step(record: Step, start: int | None, names: Sequence[str]) -> Step:
        (move,) = record.moves
        held, wanted = buffers(move.input), buffers(move.output)
        moves = [changed(move, {"tensor": n, "input": held[n], "output": wanted[n]}) for n in names]
        return changed(record, {"moves": tuple(moves), "start": start})

    return tuple(starmap(tensor, tensors)), tuple(starmap(step, steps))


class _Buffers(dict[str, Buffer]):
    """Maps a tensor's name to its copy of a record's buffer, which is made on first use."""

    def __init__(self, record: Buffer) -> None:
        self._record = record

    def __missing__(self, tensor: str) -> Buffer:
        self[tensor] = buffer = changed(self._record, {"name": tensor + self._record.name})
        return buffer


def changed(model: Model, fields: dict[str, Any]) -> Model:
    """Copy a frozen model with some fields replaced, three times as fast as `model_copy`."""
    copy = object.__new__(type(model))
    _set(copy, "__dict__", model.__dict__ | fields)
    _set(copy, "__pydantic_fields_set__", model.__pydantic_fields_set__)
    _set(copy, "__pydantic_extra__", None)
    _set(copy, "__pydantic_private__", None)
    return copy


_set = object.__setattr__
