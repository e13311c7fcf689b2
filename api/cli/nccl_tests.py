"""Fits a topology to the text that NVIDIA's nccl-tests prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..ir.errors import ShardplanError
from ..ir.files import reading
from ..ir.kinds import Kind
from ..ir.topology import PRESETS, Topology, node_map, topology_named
from ..planner import Timing, fit_nccl
from ..views.units import counted

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What Open MPI, srun and MPICH put before a rank's output. MPICH repeats it inside a row.
_RANK_PREFIX = re.compile(
    r"\[[\w@.-]+,\d+\](?:\[[\w.:-]+\])?<std(?:out|err)>:|^ *\d+:(?= )|(?:^|(?<=[\dA]))\[\d+\](?= )",
    re.MULTILINE,
)
# A line of NCCL's log is [time] host:pid:tid [device] NCCL LEVEL. This matches after the host.
_LOG = re.compile(r":\d+:\d+ \[-?\d+\] (?:\S+ )?NCCL [A-Z]+\b")
_LOG_TIME = re.compile(r"\[\d[\d :.-]{7,40}\] $")
_LONGEST_HOST_NAME = 255

_RANK = (
    r"\bRank\s+(?P<rank>\d{1,9})\s+(?:Group\s+(?P<group>-?\d+)\s+)?Pid\s+\d+\s+"
    r"on\s+(?P<host>\S+)\s+device\s+\d+(?P<device>.*)"
)
# A warning may break a row over lines. Only the out-of-place columns are needed.
_ROW = (
    r"(?<![\w.,])(?P<size>\d{1,15})\s+\d+\s+[a-z]\w*\s+"
    r"(?:(?P<redop>[a-z]+)\s+)?(?:(?P<root>-?\d{1,9})\s+)?"
    r"(?P<time>\d{1,9}(?:\.\d+)?(?:e\+0\d)?)\s+\d+\.\d+\s+(?P<busbw>\d{1,9}\.\d+)\s+"
    r"(?P<wrong>N/A|\d\S*)(?P<in_place>.*)"
)
_ENTRY = re.compile(
    r"Collective test (?:starting: +(?P<program>\S+)|concluded.*)"
    r"|(?P<settings>\bnThread\b)|(?P<header>\bsize\s+count\s+type\b)"
    rf"|{_RANK}|{_ROW}|\b(?P<command>[a-z_]{{1,20}})_perf\b"
)

_EXPECTED = (
    "give the text that nccl-tests' all_gather_perf, reduce_scatter_perf, all_reduce_perf or "
    "alltoall_perf prints on 2 or more ranks, with its '# Rank' lines and its rows of "
    "size, count, type, time, algbw and busbw"
)
# A node with more GPUs than this is an NVLink domain that spans several hosts.
_MOST_GPUS_IN_A_HOST = 16


class _Program(NamedTuple):
    """The traits by which the output of an nccl-tests program can be recognised."""

    kind: Kind | None
    reduces: bool | None
    """Whether its rows name a redop, or None if that differs between versions."""
    passes: int | None
    """busbw is algbw * passes * (ranks - 1) / ranks. With None, it equals algbw."""
    checks_in_place: bool


_PROGRAMS = {
    "all_gather": _Program("all_gather", False, 1, True),
    "reduce_scatter": _Program("reduce_scatter", True, 1, True),
    "all_reduce": _Program("all_reduce", True, 2, True),
    "alltoall": _Program("all_to_all", False, 1, False),
    "sendrecv": _Program(None, None, None, False),
    "hypercube": _Program(None, False, None, True),
}


class _Rank(NamedTuple):
    group: str | None
    host: str


class _Row(NamedTuple):
    size: int
    seconds: float
    bus_bandwidth: float
    precision: float
    """The relative error that printing may have added to the time."""
    reduces: bool
    has_root: bool
    checks_in_place: bool | None
    """None if the run checked no values, or the row was cut short."""

    def agrees_with(self, program: _Program, ranks: int) -> bool:
        """Tell whether the printed busbw is what `program` would compute from size and time."""
        factor = program.passes * (1 - 1 / ranks) if program.passes else 1
        expected = factor * self.size / self.seconds
        return abs(self.bus_bandwidth - expected) <= 0.006e9 + self.precision * expected


@dataclass
class Run:
    """The output of one run of an nccl-tests program."""

    program: str | None = None
    command: str = ""
    """The last program named in the text before the run, such as in an echoed command line."""
    device: str = ""
    ranks: dict[int, _Rank] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)

    def timings(self, file_name: str, as_one_node: bool = False) -> list[Timing]:
        """Return the times of its intact rows, or raise an error that says why none can be used."""
        nodes, ranks_per_node, groups = self._placement(as_one_node)
        ranks = nodes * ranks_per_node
        name = self.program or self._inferred_program(ranks, file_name)
        program = _PROGRAMS.get(name)
        if program is None or program.kind is None:
            raise ShardplanError(f"it is of {name}, which is not fitted")
        # Check only the largest sizes, as the bandwidths of small ones round to zero.
        largest = sorted(self.rows, key=lambda row: row.size)[-3:]
        if not any(row.agrees_with(program, ranks) for row in largest):
            raise ShardplanError(f"its times and busbw do not fit {name} on {ranks} ranks")
        return [
            Timing(program.kind, row.size, nodes, ranks_per_node, row.seconds, groups)
            for row in self.rows
            if row.agrees_with(program, ranks)
        ]

    def _placement(self, as_one_node: bool) -> tuple[int, int, int]:
        """Return (nodes in a group, ranks of a group on each node, groups that share a node)."""
        if not self.ranks or max(self.ranks) >= len(self.ranks):
            raise ShardplanError("it lacks '# Rank' lines, which say where the ranks were")
        on_node = Counter(
            (group, "" if as_one_node else host) for group, host in self.ranks.values()
        )
        nodes = Counter(group for group, _ in on_node)
        if len(set(on_node.values())) > 1 or len(set(nodes.values())) > 1:
            raise ShardplanError("its ranks are spread unevenly over hosts or groups")
        if len(nodes) == len(self.ranks):
            raise ShardplanError("each rank was alone, as when nccl-tests is built without MPI=1")
        groups = Counter(node for _, node in on_node)
        return max(nodes.values()), max(on_node.values()), max(groups.values())

    def _inferred_program(self, ranks: int, file_name: str) -> str:
        """Infer the program from the rows, then from the command line or the file's name."""
        # A row that was cut short does not show what was checked.
        sample = next((row for row in self.rows if row.checks_in_place is not None), self.rows[0])
        if sample.has_root:
            return "a collective with a root"
        agreeing = {
            name: sum(row.agrees_with(program, ranks) for row in self.rows)
            for name, program in _PROGRAMS.items()
            if program.reduces in (None, sample.reduces)
            and sample.checks_in_place in (None, program.checks_in_place)
        }
        names = [name for name, count in agreeing.items() if count == max(agreeing.values())]
        if len(names) == 1:
            return names[0]
        for clue in (self.command, file_name):
            named = [name for name in names if _letters(name) in _letters(clue)]
            if len(named) == 1:
                return named[0]
        raise ShardplanError(
            f"it could be of {' or '.join(names)}, so the file's name must say which"
        )


def read_runs(content: bytes) -> list[Run]:
    """Parse nccl-tests output, and return the runs that have rows of times, in order."""
    runs, command = [Run()], ""
    for entry in _ENTRY.finditer(_without_logs(content.decode("utf-8-sig", "replace"))):
        # A run that failed has ranks but no rows.
        starts_again = (entry["program"] or entry["settings"]) and runs[-1].ranks
        if starts_again or ((entry["rank"] or entry["header"]) and runs[-1].rows):
            runs.append(Run())
        run = runs[-1]
        if entry["command"]:
            command = entry["command"]
        elif entry["program"]:
            run.program = entry["program"].rpartition("/")[2].partition("_perf")[0]
        elif entry["rank"]:
            run.ranks[int(entry["rank"])] = _Rank(entry["group"], entry["host"])
            run.device, run.command, command = entry["device"], run.command or command, ""
        elif entry["size"] and int(entry["size"]) and float(entry["time"]):
            run.rows.append(_row(entry))
    return [run for run in runs if run.rows]


def _row(entry: re.Match[str]) -> _Row:
    in_place = entry["in_place"].split()
    is_checked = entry["wrong"] != "N/A" and len(in_place) >= 4
    return _Row(
        size=int(entry["size"]),
        seconds=float(entry["time"]) / 1e6,
        bus_bandwidth=float(entry["busbw"]) * 1e9,
        precision=0.05 if "e" in entry["time"] else 0.002,
        reduces=entry["redop"] not in (None, "none"),
        has_root=int(entry["root"] or -1) >= 0,
        checks_in_place="N/A" not in in_place if is_checked else None,
    )


def _without_logs(text: str) -> str:
    """Remove colour codes, rank prefixes and NCCL's log lines, and rejoin the rows they cut."""
    text = _RANK_PREFIX.sub("", "\n".join(_COLOUR.sub("", text).splitlines()))
    hosts = {entry["host"] for entry in re.finditer(_RANK, text)}
    kept = []
    for line in text.split("\n"):
        log = _LOG.search(line)
        if log is None:
            kept.append(line + "\n")
            continue
        # The log's host name follows the interrupted row without a space, so look for known hosts.
        before, space, word = line[: log.start()].rpartition(" ")
        starts = range(len(word))[-_LONGEST_HOST_NAME:]
        host_at = (start for start in starts if word[start:] in hosts)
        kept.append(_LOG_TIME.sub("", before + space + word[: next(host_at, 0)]))
    return "".join(kept)


def _letters(name: str) -> str:
    """Normalise a name, so that "AllToAll", "all-to-all" and "all2all" are equal."""
    return re.sub("[^a-z]", "", name.lower().replace("l2a", "ltoa"))


def fit_logs(paths: Sequence[Path], start_name: str | None) -> tuple[Topology, list[str]]:
    """Fit a topology to files of nccl-tests output. Also return why any runs were skipped.

    Whatever the files do not measure comes from `start_name`, a preset or a topology file.
    """
    runs_in = {path: _runs_in_file(path) for path in paths}
    name = start_name or _preset_for([run for runs in runs_in.values() for run in runs])
    start = topology_named(name)
    timings, skipped = [], []
    for path, runs in runs_in.items():
        for number, run in enumerate(runs, 1):
            try:
                timings += _usable_timings(run, path, start)
            except ShardplanError as error:
                skipped.append(f"run {number} of {str(path)!r}, as {error}")
    if not timings:
        raise ShardplanError(f"No run can be used. Skipped {skipped[0]}; {_EXPECTED}.")

    # Take the node size from the runs, unless the user's topology file states it.
    if name.lower() in PRESETS or node_map(start) is None:
        start = _with_nodes_of(timings, start)
    fit = fit_nccl(_one_per_doubling(timings), start, ("intra.bandwidth", "inter.bandwidth"))
    rows = counted(len(timings), "row")
    note = f"From {rows} of nccl-tests, {fit.describe()}; all else is from {Path(name).name}"
    return replace(fit.topology, note=note), skipped


def _runs_in_file(path: Path) -> list[Run]:
    with reading(path) as content:
        runs = read_runs(content)
        if not runs:
            raise ShardplanError(f"The file has no rows of times in UTF-8; {_EXPECTED}.")
    return runs


def _preset_for(runs: Sequence[Run]) -> str:
    """Return the name of the preset for the GPU that the runs name, or else "h100"."""
    words = {word for run in runs for word in re.findall(r"\w+", run.device.lower())}
    names = sorted(words & PRESETS.keys())
    if len(names) > 1:
        raise ShardplanError(
            f"The runs are from different GPUs, {' and '.join(names)}; "
            "give the files of one cluster, or choose with --topology."
        )
    return names[0] if names else "h100"


def _usable_timings(run: Run, path: Path, start: Topology) -> list[Timing]:
    node = start.ranks_per_node or 1
    spans_hosts = node > _MOST_GPUS_IN_A_HOST
    if spans_hosts and len(run.ranks) > node:
        raise ShardplanError("it does not say which hosts share an NVLink domain")
    return run.timings(path.name, as_one_node=spans_hosts)


def _with_nodes_of(timings: Sequence[Timing], start: Topology) -> Topology:
    """Return `start` with the node size that the timings show.

    A run on one host, or with one GPU per host, may use only part of a node, so it cannot shrink
    it.
    """
    widest = max(timing.ranks_per_node * timing.groups for timing in timings)
    between = [timing.ranks_per_node * timing.groups for timing in timings if timing.nodes > 1]
    if max(between, default=1) == 1:
        if not between and start.ranks_per_node is None:
            return start
        widest = max(widest, start.ranks_per_node or 1)
    nics = start.nics_per_node
    if nics:
        nics = widest if nics == start.ranks_per_node else min(nics, widest)
    return replace(start, ranks_per_node=widest, nics_per_node=nics)


def _one_per_doubling(timings: Sequence[Timing]) -> list[Timing]:
    """Keep the median row of each doubling in size, so that repeated rows do not skew the fit."""
    similar = defaultdict(list)
    for timing in timings:
        similar[timing._replace(size=timing.size.bit_length(), seconds=0)].append(timing)
    by_speed = (sorted(rows, key=lambda row: row.size / row.seconds) for rows in similar.values())
    return [rows[len(rows) // 2] for rows in by_speed]
