"""What `shardplan run` found."""

from typing import NamedTuple

from rich.console import Group, RenderableType

from ..views.terminal import table
from ..views.units import counted, duration


class Outcome(NamedTuple):
    ranks: int
    backend: str
    checked_values: int
    wrong_values: int
    predicted_bytes: int
    measured_bytes: int | None
    measured_seconds: float
    calls: dict[str, list[int]]
    """For each function of the backend, how often each rank called it in one run."""

    def describe(self) -> RenderableType:
        values = counted(self.checked_values, "value")
        verdict = f"Checked {values}: all are right."
        if self.wrong_values:
            verdict = f"FAILED: {self.wrong_values:,} of {values} are wrong."
        measured = "not counted" if self.measured_bytes is None else f"{self.measured_bytes:,}"
        note = "Bytes are counted only for gloo on Linux."
        if self.measured_bytes is not None:
            note = "Measured bytes are the kernel's count, and include gloo's message headers."
        if self.measured_bytes is not None and self.backend != "gloo":
            note += "\ngloo's own collectives may send other amounts than NCCL's."
        return Group(
            f"Ran on {counted(self.ranks, 'rank')} over {self.backend} "
            f"in {duration(self.measured_seconds)}.",
            verdict,
            "",
            table(
                ("", "predicted", "measured"),
                [("bytes sent", f"{self.predicted_bytes:,}", measured)],
            ),
            "",
            note,
            "",
            self._describe_calls(),
        )

    def _describe_calls(self) -> RenderableType:
        if not self.calls:
            return "No rank called the backend."
        rows = [
            (name, f"{sum(map(bool, counts)):,}", f"{max(counts):,}", f"{sum(counts):,}")
            for name, counts in self.calls.items()
        ]
        return table(("call", "ranks", "most on one", "in all"), rows)
