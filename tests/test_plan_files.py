"""Plans as JSON."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given

import shardplan as sp

from cases import plan_of, problem_of, squeezed_plan
from strategies import options, problems, sides_of, squeezes

TESTS = Path(__file__).parent
SCHEMA = json.loads((TESTS.parent / "docs" / "plan.schema.json").read_text())
PLAN = plan_of(problem_of([64, 64], [2, 2], "P,S(0)", "S(1),R"))


def test_the_published_schema_is_current():
    assert sp.Plan.model_json_schema() == SCHEMA, "run 'make schema'"


@given(problems(), options(), squeezes())
def test_plans_round_trip_and_fit_the_schema(problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    assert sp.Plan.from_json(plan.to_json()) == plan
    jsonschema.Draft202012Validator(SCHEMA).validate(json.loads(plan.to_json()))


@pytest.mark.parametrize("path", sorted(TESTS.glob("saved/plan-*.json")), ids=lambda p: p.name)
def test_saved_plans_open_whole_and_run(path):
    plan, data = sp.Plan.from_json(path.read_bytes()), json.loads(path.read_text())
    assert json.loads(plan.to_json()) == data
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
        ('{"format_version": 2}', "format version 2.*upgrade"),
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
