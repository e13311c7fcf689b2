"""How layouts appear in a plan's JSON."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationInfo,
)

from .caches import cached
from .layout.intermediate import OwnerLayout, RelayLayout
from .layout.layout import BoxLayout, HaloLayout, IndexLayout, Layout, SubarrayLayout, shard_table
from .layout.mesh import Mesh
from .limits import MAX_SHARDS_IN_A_FILE, at_most

Whole = Annotated[StrictInt, Field(ge=0, lt=2**62)]
Wholes = tuple[Whole, ...]
Positive = Annotated[Whole, Field(ge=1)]
Nodes = Positive | Wholes


class Frozen(BaseModel):
    """The base of saved models: immutable, with no unknown fields and no NaN or infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


class OnMesh(Frozen):
    """A saved layout of placements on a mesh. Without `ranks`, the mesh holds 0, 1, 2 and so on."""

    kind: Literal["mesh"] = "mesh"
    shape: Wholes
    mesh: Wholes
    names: tuple[str, ...] | None = None
    ranks: Wholes | None = None
    placements: str

    def build(self) -> Layout:
        return Layout(self.shape, Mesh(self.mesh, self.names, self.ranks), self.placements)


class InBoxes(Frozen):
    """A saved layout of boxes, as (lower, upper) corners by rank.

    With `strict=False`, the boxes may overlap or leave gaps.
    """

    kind: Literal["boxes"] = "boxes"
    shape: Wholes
    boxes: dict[int, tuple[tuple[Wholes, Wholes], ...]]
    strict: Literal[False] | None = None

    def build(self) -> Layout:
        return BoxLayout(self.shape, self.boxes, self.strict is None)


class InIndices(Frozen):
    """A saved layout in which each rank stacks the slices that it lists along `dim`."""

    kind: Literal["indices"] = "indices"
    shape: Wholes
    indices: dict[int, Wholes]
    dim: Whole

    def build(self) -> Layout:
        return IndexLayout(self.shape, self.indices, self.dim)


class WithHalo(Frozen):
    """A saved layout of `base` with ghost cells: on each dim, so many before and after a shard."""

    kind: Literal["halo"] = "halo"
    base: "Described"
    width: tuple[tuple[Whole, Whole], ...]
    periodic: tuple[StrictBool, ...]

    def build(self) -> Layout:
        return self.base.build().with_halo(self.width, self.periodic)


class InSubarray(Frozen):
    """A saved layout of the part of `base` between the corners `lower` and `upper`."""

    kind: Literal["subarray"] = "subarray"
    base: "Described"
    lower: Wholes
    upper: Wholes

    def build(self) -> Layout:
        return self.base.build().subarray(self.lower, self.upper)


class AtOwners(Frozen):
    """A saved `OwnerLayout`. `dims` gives the dim along which each region is split."""

    kind: Literal["owners"] = "owners"
    source: "Described"
    target: "Described"
    dims: Whole | Wholes

    def build(self) -> Layout:
        return OwnerLayout(self.source.build(), self.target.build(), self.dims)


class AtRelays(Frozen):
    """A saved `RelayLayout`. `dims` and `parts` say along what and how often regions are split.

    `nodes` is the number of ranks on each node, or a list of every rank's node.
    """

    kind: Literal["relays"] = "relays"
    base: "Described"
    nodes: Nodes
    dims: Whole | Wholes
    parts: Positive | tuple[Positive, ...]

    def build(self) -> Layout:
        return RelayLayout(self.base.build(), self.nodes, self.dims, self.parts)


Described = Annotated[
    OnMesh | InBoxes | InIndices | WithHalo | InSubarray | AtOwners | AtRelays,
    Field(discriminator="kind"),
]
_DESCRIBED: TypeAdapter[Described] = TypeAdapter(Described, config=ConfigDict(defer_build=True))


@cached(256)
def _describe(layout: Layout) -> Any:
    """Return the model under which a layout is saved."""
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
    if isinstance(layout, HaloLayout):
        return WithHalo(base=_describe(layout.base), width=layout.width, periodic=layout.periodic)
    if isinstance(layout, IndexLayout):
        return InIndices(shape=layout.shape, indices=layout.indices, dim=layout.dim)
    if isinstance(layout, BoxLayout):
        return InBoxes(
            shape=layout.shape, boxes=layout.boxes, strict=None if layout.strict else False
        )
    mesh = layout.mesh
    assert mesh is not None
    ranks = None if mesh.ranks == tuple(range(len(mesh.ranks))) else mesh.ranks
    return OnMesh(
        shape=layout.shape, mesh=mesh.shape, names=mesh.names, ranks=ranks, placements=str(layout)
    )


class LayoutsOfAFile:
    """Builds each distinct layout in a file once, and limits their total size.

    A few bytes of JSON can describe millions of shards, so the file's size is no protection.
    """

    def __init__(self) -> None:
        self._built: dict[str, Layout] = {}
        self._shards = 0

    @staticmethod
    def of(info: ValidationInfo) -> "LayoutsOfAFile":
        """Return the instance that pydantic was given as its context, or else a new one."""
        return info.context if isinstance(info.context, LayoutsOfAFile) else LayoutsOfAFile()

    def count(self, shards: int) -> None:
        """Add to the number of shards, and raise if the total is above the limit."""
        self._shards += shards
        what = "The number of shards in all its layouts"
        at_most(self._shards, MAX_SHARDS_IN_A_FILE, what, "split it into several files")

    def get(self, given: object, build: Callable[[], Layout]) -> Layout:
        """Return the layout for the JSON value `given`, calling `build` the first time."""
        if (text := repr(given)) not in self._built:
            self._built[text] = layout = build()
            self.count(shards_in(layout))
        return self._built[text]


def shards_in(layout: Layout) -> int:
    """Count the rows of a layout's shard table and partitions, as a measure of its memory."""
    table = shard_table(layout)
    return len(table.rank) + sum(cuts.rows for cuts in table.partitions)


@cached(256)
def as_json(layout: Layout) -> str:
    """Return a layout's JSON."""
    text: str = _describe(layout).model_dump_json(exclude_none=True)
    return text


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
