"""Plans as JSON."""

import json
import re
from functools import partial
from itertools import pairwise
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given

import shardplan as sp
from shardplan.executor.runtime.executable import Executable

from cases import plan_of, problem_of, squeezed_plan
from oracle import check_values
from strategies import options, problems, sides_of, squeezes
from tiers import examples

TESTS = Path(__file__).parents[1]
SCHEMA = json.loads((TESTS.parent / "docs" / "plan.schema.json").read_text())
PLAN = plan_of(problem_of([64, 64], [2, 2], "P,S(0)", "S(1),R"))


def test_the_published_schema_is_current():
    assert sp.Plan.model_json_schema() == SCHEMA, "run 'make schema'"


@given(problems(), options(), squeezes())
def test_plans_round_trip_and_fit_the_schema(problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    loaded = sp.Plan.from_json(plan.to_json())
    assert loaded == plan and Executable(loaded).digest == Executable(plan).digest
    jsonschema.Draft202012Validator(SCHEMA).validate(json.loads(plan.to_json()))


def without_costs(value, path=()):
    """Each plain value in a plan's JSON, by its path."""
    if not isinstance(value, dict | list):
        return {} if {"cost", "floor", "format_version"} & set(path) else {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, own in entries for k, v in without_costs(own, (*path, key)).items()}


@pytest.mark.parametrize("path", sorted(TESTS.glob("saved/plan-*.json")), ids=lambda p: p.name)
def test_saved_plans_open_whole_and_run(path):
    plan, data = sp.Plan.from_json(path.read_bytes()), json.loads(path.read_text())
    sp.verify(plan)
    assert without_costs(data).items() <= without_costs(json.loads(plan.to_json())).items()
    assert sp.Plan.from_json(plan.to_json()) == plan
    assert sp.Plan.from_json(path.read_bytes(), reprice=False) == sp.Plan.model_validate(data)
    inputs, due = {}, {}
    for tensor in data["tensors"]:
        src, dst = (tensor[end]["layout"] for end in ("source", "target"))
        held, wanted = sides_of({"shape": src["shape"], "src": src, "dst": dst})
        inputs[tensor["name"]], full = held.scatter_numbers(tensor["source"]["dtype"])
        due[tensor["name"]] = wanted, tensor["target"]["dtype"], full
    for name, results in sp.simulate(plan, inputs).items():
        wanted, dtype, full = due.pop(name)
        np.testing.assert_allclose(
            wanted.gather(results, dtype).astype(complex), full.astype(complex), 1e-6, 1e-6
        )
    assert not due


@pytest.mark.parametrize("name", json.loads((TESTS / "saved" / "senders.json").read_text()))
def test_saved_plans_have_the_senders_that_their_release_gave_them(name):
    links = sp.study.per_link(sp.Plan.from_json((TESTS / "saved" / name).read_bytes()))
    due = json.loads((TESTS / "saved" / "senders.json").read_text())[name]
    assert links[["sender", "receiver", "bytes"]].values.tolist() == due


def test_a_version_1_plan_is_priced_anew():
    data = json.loads((TESTS / "saved" / "plan-1-all-reduce.json").read_text())
    seconds, data["cost"]["seconds"], data["floor"]["total_bytes"] = data["cost"]["seconds"], 0, 0
    plan = sp.Plan.from_json(json.dumps(data))
    assert (plan.cost.seconds, plan.floor.total_bytes) == (pytest.approx(seconds), 14336)
    with pytest.raises(sp.ShardplanError, match="above its limit"):
        sp.verify(sp.Plan.from_json(json.dumps(data | {"memory_limit": 1})))


@pytest.mark.parametrize("path", sorted(TESTS.glob("saved/plan-2-*.json")), ids=lambda p: p.name)
def test_a_plan_from_another_cost_model_gets_todays_times_and_keeps_its_bytes(path):
    text = path.read_text()
    other = re.sub(r'"seconds":[^,}]+', '"seconds":7.0', text)
    assert sp.Plan.from_json(other, reprice=False).cost.seconds == 7
    plan, today = sp.Plan.from_json(other), sp.Plan.from_json(text)
    sp.verify(plan)
    assert plan.cost.seconds == pytest.approx(today.cost.seconds) and plan.cost.seconds < 1
    assert json.loads(plan.to_json()).keys() == json.loads(text).keys()
    with pytest.raises(sp.ShardplanError, match=r"it states .* as total_bytes"):
        sp.verify(sp.Plan.from_json(other.replace('"total_bytes":', '"total_bytes":1')))


def test_the_split_of_a_derived_layout_is_in_the_plan():
    """Another split of the owners is another plan, with the same values."""
    problem = problem_of([6, 6], [3], "P", "R")
    text = plan_of(problem, objective="bytes").to_json()
    plans = [sp.Plan.from_json(text.replace('"dims":0', f'"dims":{dim}')) for dim in (0, 1)]
    assert [plan.steps[0].moves[0].via.local_shape(0) for plan in plans] == [(2, 6), (6, 2)]
    assert Executable(plans[0]).digest != Executable(plans[1]).digest
    for plan in plans:
        check_values(*sides_of(problem), "float32", partial(sp.simulate, plan))
    for dims, message in [("2", "splits dim 2"), ("[0,0]", "2 dims for 1 regions")]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.Plan.from_json(text.replace('"dims":0', f'"dims":{dims}'))


@examples(150)
@given(problems(pending_target=False), options(), options())
def test_a_plan_can_start_from_any_layout_of_another(problem, chosen, then):
    first = plan_of(problem, **chosen)
    source, target = first.tensors[0].source.layout, first.tensors[0].target.layout
    moves = [step.moves[0] for step in first.steps]
    for layout in {move.via or move.output.layout for move in moves} - {target}:
        legs = [
            sp.plan(*ends, problem["dtype"], **then) for ends in pairwise([source, layout, target])
        ]
        there, on = (sp.Plan.from_json(leg.to_json()) for leg in legs)
        assert on.cost.total_bytes >= on.floor.total_bytes
        check_values(*sides_of(problem), problem["dtype"], partial(in_turn, there, on))


def in_turn(first, second, inputs):
    return sp.simulate(second, sp.simulate(first, inputs))


def test_a_buffers_name_does_not_change_how_a_plan_is_called():
    text = plan_of(problem_of([2], [2], "S(0)", "R")).to_json()
    renamed = sp.Plan.from_json(text.replace('"name":"source"', '"name":"tensor/source"'))
    assert sp.simulate(renamed, dict(enumerate(np.float32([[1], [2]]))))[0].tolist() == [1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding):
    text = json.dumps(json.loads(PLAN.to_json()), indent=2).replace("\n", "\r\n")
    assert sp.Plan.from_json(text.encode(encoding)) == sp.Plan.from_json("\ufeff" + text) == PLAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (PLAN.to_json()[:-20], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (b"\x80\x81", "not valid JSON"),
        ("[]", "its top level"),
        ('{"steps": [], "steps": []}', "the key 'steps' is given twice"),
        ("{}", "lacks 'format_version'"),
        ('{"format_version": 3}', "format version 3.*upgrade"),
        (PLAN.to_json().replace('"groups"', '"grups"'), "unknown field 'steps.0.grups'"),
        (PLAN.to_json().replace('"rounds":1', '"rounds":0'), "steps.0.rounds"),
        (PLAN.to_json().replace("P(sum)", "Q(sum)"), r"'Q\(sum\)' is unknown"),
        (
            PLAN.to_json().replace('"scratch_bytes":', '"scratch_bytes":' + "9" * 400),
            "scratch_bytes",
        ),
        (Path("plan.json"), "pass the contents"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damaged_files(text, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.Plan.from_json(text)
