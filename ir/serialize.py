"""How layouts appear in a plan's JSON."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictInt,
    TypeAdapter,
    ValidationInfo,
)

from .caches import cached
from .layout.layout import BoxLayout, Layout, SubarrayLayout, shard_table
from .layout.mesh import Mesh
from .layout.owners import OwnerLayout
from .layout.relays import RelayLayout
from .limits import MAX_SHARDS_IN_A_FILE, at_most

Whole = Annotated[StrictInt, Field(ge=0, lt=2**62)]
Wholes = tuple[Whole, ...]
Positive = Annotated[Whole, Field(ge=1)]
Nodes = Positive | Wholes


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


class OnMesh(Frozen):
    """Placements on a mesh. Without `ranks`, the mesh holds 0, 1, 2 and so on."""

    kind: Literal["mesh"] = "mesh"
    shape: Wholes
    mesh: Wholes
    names: tuple[str, ...] | None = None
    ranks: Wholes | None = None
    placements: str

    def build(self) -> Layout:
        return Layout(self.shape, Mesh(self.mesh, self.names, self.ranks), self.placements)


class InBoxes(Frozen):
    """Each rank's boxes as (lower, upper) corners. Unless `strict`, they need not tile."""

    kind: Literal["boxes"] = "boxes"
    shape: Wholes
    boxes: dict[int, tuple[tuple[Wholes, Wholes], ...]]
    strict: Literal[False] | None = None

    def build(self) -> Layout:
        return BoxLayout(self.shape, self.boxes, self.strict is None)


class InSubarray(Frozen):
    """The box of `base` from `lower` to `upper`."""

    kind: Literal["subarray"] = "subarray"
    base: "Described"
    lower: Wholes
    upper: Wholes

    def build(self) -> Layout:
        return self.base.build().subarray(self.lower, self.upper)


class AtOwners(Frozen):
    """The owner layout between a source and a target. `dims` says how each region is split."""

    kind: Literal["owners"] = "owners"
    source: "Described"
    target: "Described"
    dims: Whole | Wholes

    def build(self) -> Layout:
        return OwnerLayout(self.source.build(), self.target.build(), self.dims)


class AtRelays(Frozen):
    """The relay layout of `base`. `nodes` is the ranks to a node, or each rank's node.

    `dims` and `parts` say how each region is split.
    """

    kind: Literal["relays"] = "relays"
    base: "Described"
    nodes: Nodes
    dims: Whole | Wholes
    parts: Positive | tuple[Positive, ...]

    def build(self) -> Layout:
        return RelayLayout(self.base.build(), self.nodes, self.dims, self.parts)


Described = Annotated[
    OnMesh | InBoxes | InSubarray | AtOwners | AtRelays, Field(discriminator="kind")
]
_DESCRIBED: TypeAdapter[Described] = TypeAdapter(Described, config=ConfigDict(defer_build=True))


@cached(256)
def _describe(layout: Layout) -> Any:
    if isinstance(layout, OwnerLayout):
        return AtOwners(
            source=_describe(layout.source), target=_describe(layout.target), dims=layout.dims
        )
    if isinstance(layout, RelayLayout):
        return AtRelays(
            base=_describe(layout.base), nodes=layout.nodes, dims=layout.dims, parts=layout.parts
        )
    if isinstance(layout, SubarrayLayout):
        return InSubarray(base=_describe(layout.base), lower=layout.box[0], upper=layout.box[1])
    if isinstance(layout, BoxLayout):
        return InBoxes(
            shape=layout.shape, boxes=layout.boxes, strict=None if layout.tiles else False
        )
    mesh = layout.mesh
    assert mesh is not None
    ranks = None if mesh.ranks == tuple(range(len(mesh.ranks))) else mesh.ranks
    return OnMesh(
        shape=layout.shape, mesh=mesh.shape, names=mesh.names, ranks=ranks, placements=str(layout)
    )


class LayoutsOfAFile:
    """Builds each layout once. A few bytes can state many ranks, so their total has a limit."""

    def __init__(self) -> None:
        self._built: dict[str, Layout] = {}
        self._shards = 0

    @staticmethod
    def of(info: ValidationInfo) -> "LayoutsOfAFile":
        return info.context if isinstance(info.context, LayoutsOfAFile) else LayoutsOfAFile()

    def count(self, shards: int) -> None:
        self._shards += shards
        what = "The number of shards in all its layouts"
        at_most(self._shards, MAX_SHARDS_IN_A_FILE, what, "split it into several files")

    def get(self, given: object, build: Callable[[], Layout]) -> Layout:
        if (alike := repr(given)) not in self._built:
            self._built[alike] = layout = build()
            self.count(shards_in(layout))
        return self._built[alike]


def shards_in(layout: Layout) -> int:
    """Count the rows of a layout's table and of its partitions, which is what takes memory."""
    table = shard_table(layout)
    return len(table.rank) + sum(cuts.rows for cuts in table.partitions)


@cached(256)
def json_size(layout: Layout) -> int:
    return len(_describe(layout).model_dump_json(exclude_none=True))


def layout_from_data(value: object) -> Layout:
    return _DESCRIBED.validate_python(value).build()


def _validated(value: object, info: ValidationInfo) -> Layout:
    if isinstance(value, Layout):
        return value
    return LayoutsOfAFile.of(info).get(value, lambda: layout_from_data(value))


def layout_to_data(layout: Layout) -> Any:
    return _describe(layout).model_dump(mode="json", exclude_none=True)


LayoutField = Annotated[
    Layout,
    PlainValidator(_validated, json_schema_input_type=Described),
    PlainSerializer(_describe, return_type=Described),
]
