"""A compact form for plans of many tensors, in memory and in JSON.

Tensors or steps that differ only in name and start phase share a template, called a record. It is
a Tensor, or a Step with one move, whose tensor name is empty. A real tensor's buffers are named by
putting the tensor's name before the record's buffer names.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import starmap
from typing import Annotated, Any, NamedTuple, TypeVar, cast

from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    StrictInt,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)

from .errors import ShardplanError, brief
from .layout.layout import Layout
from .limits import MAX_MOVES, MAX_PHASES, MAX_TENSORS, at_most
from .serialize import Frozen, LayoutField, LayoutsOfAFile, Whole, Wholes, layout_to_data
from .steps import Buffer, GroupsField, Move, Step, Tensor

Model = TypeVar("Model", bound=BaseModel)
_MOST_AT_ONCE = 2**13


def are_many(tensors: Sized) -> bool:
    """Tell whether a plan has so many tensors that it is best handled as records."""
    return len(tensors) > _MOST_AT_ONCE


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
        if not are_many(self.tensors):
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


Entry = TypeVar("Entry")


class SavedRecords(Frozen):
    """The JSON that replaces `tensors` and `steps` in a large plan. Numbers index its lists."""

    layouts: tuple[LayoutField, ...]
    groups: tuple[GroupsField, ...]
    tensors: tuple[dict[str, Any], ...]
    """The records of tensors, with an index in place of each layout."""
    steps: tuple[dict[str, Any], ...]
    """The records of steps, with an index in place of each layout and of the groups."""
    names: Annotated[tuple[str, ...], Field(max_length=MAX_TENSORS)]
    tensor_records: Wholes
    """The record of each tensor in `names`."""
    step_records: Wholes
    starts: tuple[Annotated[StrictInt, Field(ge=0, lt=MAX_PHASES)] | None, ...]
    moved: tuple[Annotated[tuple[Whole, ...], Field(min_length=1)], ...]
    """For each step, the indices in `names` of the tensors that it moves."""


def read_records(data: Any, layouts: LayoutsOfAFile) -> dict[str, Any]:
    """Return the `tensors` and `steps` of a plan that was saved as records."""
    saved = SavedRecords.model_validate(data, context=layouts)
    at_most(sum(map(len, saved.moved)), MAX_MOVES, "The number of moves", "split the plan")
    tables = {"layout": saved.layouts, "via": saved.layouts, "groups": saved.groups}
    buffers: dict[Buffer, Buffer] = {}

    def filled(value: Any, field: str = "") -> Any:
        if field in tables:
            return _entry(tables[field], value, field)
        if field == "moves" and isinstance(value, list) and len(value) == 1:
            return [filled(value[0], "move")]
        if field == "moves":
            raise ShardplanError("A record of a step must have one move; save the plan again.")
        if field not in ("", "move", *_BUFFER_FIELDS) or not isinstance(value, dict):
            return value
        fields = {name: filled(part, name) for name, part in value.items()}
        if field not in _BUFFER_FIELDS:
            return fields
        buffer = Buffer.model_validate(fields)
        return buffers.setdefault(buffer, buffer)

    tensors = [Tensor.model_validate(filled(record)) for record in saved.tensors]
    steps = [Step.model_validate(filled(record)) for record in saved.steps]
    per_step = saved.step_records, saved.starts, saved.moved
    if len(saved.names) != len(saved.tensor_records) or len(set(map(len, per_step))) > 1:
        raise ShardplanError("The plan's records have lists of unequal length; save it again.")
    pairs = zip(saved.names, saved.tensor_records, strict=True)
    uses = [
        Use(_entry(steps, n, "step"), start, [_entry(saved.names, t, "tensor") for t in moved])
        for n, start, moved in zip(*per_step, strict=True)
    ]
    return Records([(name, _entry(tensors, n, "tensor")) for name, n in pairs], uses).fields()


_BUFFER_FIELDS = ("source", "target", "input", "output")


def _entry(table: Sequence[Entry], number: object, what: str) -> Entry:
    if type(number) is not int or not 0 <= number < len(table):
        raise ShardplanError(f"The plan's records have no {what} {brief(number)}; save it again.")
    return table[number]


class _NoRecord(Exception):
    """Raised when a plan cannot be expressed as records, which may happen if it was edited."""


class _Table(list[Any]):
    """A list of distinct JSON values, in order of first use."""

    def __init__(self) -> None:
        self._by_value: dict[Hashable, int] = {}
        self.known: dict[Hashable, int] = {}
        """Indices by a caller's cheaper key, so that most values need not be built."""

    def number(self, value: Hashable, data: Callable[[], Any]) -> int:
        """Return the index for a key, appending `data()` if the key is new."""
        if value not in self._by_value:
            self._by_value[value] = len(self)
            self.append(data())
        return self._by_value[value]


def write_records(
    tensors: Sequence[Tensor], steps: Sequence[Step], leave_out: Iterable[str] = ()
) -> dict[str, Any] | None:
    """Return the JSON of `SavedRecords`, or None if records cannot express the plan.

    The fields named in `leave_out` are dropped from every record.
    """
    try:
        return _Writer(frozenset(leave_out)).write(tensors, steps)
    except _NoRecord:
        return None


class _Writer:
    """Collects the distinct layouts, groups, tensors and steps of a plan, and numbers them."""

    def __init__(self, left_out: frozenset[str]) -> None:
        self._left_out = left_out
        self._layouts, self._groups, self._tensors, self._steps = (_Table() for _ in range(4))

    def write(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> dict[str, Any]:
        records = tensors.records if isinstance(tensors, Deferred) else None
        if not (records and isinstance(steps, Deferred) and steps.records is records):
            # The plan is already expanded, so treat each tensor and step as a record.
            uses = [Use(step, step.start, [move.tensor for move in step.moves]) for step in steps]
            records = Records([(tensor.name, tensor) for tensor in tensors], uses)
        place = {name: number for number, (name, _) in enumerate(records.tensors)}
        moved = [[place.get(name, -1) for name in use.names] for use in records.steps]
        if len(place) < len(tensors) or any(-1 in indices for indices in moved):
            raise _NoRecord
        tensor_records = _numbers(self._tensor, [record for _, record in records.tensors])
        step_records = _numbers(self._step, [use.record for use in records.steps])
        return {
            "layouts": self._layouts,
            "groups": self._groups,
            "tensors": self._tensors,
            "steps": self._steps,
            "names": list(place),
            "tensor_records": tensor_records,
            "step_records": step_records,
            "starts": [use.start for use in records.steps],
            "moved": moved,
        }

    def _tensor(self, tensor: Tensor) -> int:
        name, table = tensor.name, self._tensors
        signature = _key(tensor.source, name), _key(tensor.target, name), tensor.strategy
        if signature not in table.known:
            data = self._fields(tensor, {"source", "target"}) | {"name": ""}
            data |= {end: self._buffer(getattr(tensor, end), name) for end in ("source", "target")}
            table.known[signature] = table.number(repr(data), lambda: data)
        return table.known[signature]

    def _step(self, step: Step) -> int:
        kinds = {
            (_key(m.input, m.tensor), _key(m.output, m.tensor), m.reduce, id(m.via), id(m.slices))
            for m in step.moves
        }
        parts = step.groups, step.replicas, step.cost
        signature = step.kind, step.rounds, step.staging, *map(id, parts), *kinds
        table = self._steps
        if signature not in table.known:
            moves = [self._move(move) for move in step.moves[: None if len(kinds) > 1 else 1]]
            if any(move != moves[0] for move in moves):
                raise _NoRecord
            data = self._fields(step, {"groups", "moves", "start"}) | {"moves": moves[:1]}
            data["groups"] = self._groups.number(step.groups, lambda: step.groups)
            table.known[signature] = table.number(repr(data), lambda: data)
        return table.known[signature]

    def _move(self, move: Move) -> dict[str, Any]:
        data = self._fields(move, {"input", "output", "via"}) | {"tensor": ""}
        data |= {end: self._buffer(getattr(move, end), move.tensor) for end in ("input", "output")}
        return data if move.via is None else data | {"via": self._layout(move.via)}

    def _buffer(self, buffer: Buffer, tensor: str) -> dict[str, Any]:
        name = buffer.name[len(tensor) :]
        return {"name": name, "layout": self._layout(buffer.layout), "dtype": buffer.dtype}

    def _layout(self, layout: Layout) -> int:
        return self._layouts.number(layout, lambda: layout_to_data(layout))

    def _fields(self, model: BaseModel, apart: set[str]) -> dict[str, Any]:
        return model.model_dump(mode="json", exclude_none=True, exclude=apart | self._left_out)


def _key(buffer: Buffer, tensor: str) -> Hashable:
    """Return a key that a buffer shares with the same buffer of other tensors."""
    if not buffer.name.startswith(tensor):
        raise _NoRecord
    return buffer.name[len(tensor) :], id(buffer.layout), buffer.dtype


def _numbers(number_of: Callable[[Entry], int], records: Sequence[Entry]) -> list[int]:
    """Apply `number_of` to each record, calling it only once for each distinct object."""
    distinct = {id(record): record for record in records}
    numbers = {identity: number_of(record) for identity, record in distinct.items()}
    return [numbers[id(record)] for record in records]
