"""The HTML page, in headless Chromium."""

import functools
import shutil
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from hypothesis import Phase, example, given
from playwright.sync_api import sync_playwright

import shardplan as sp
from shardplan.planner import adjoint_of
from shardplan.views.documents import layout_document, plan_document
from shardplan.views.facts import step_rows
from shardplan.views.model import PlanView
from shardplan.views.units import duration, size

from cases import (
    AWKWARD,
    STAGE_QUERIES,
    STAGE_TITLES,
    awkward_plan,
    in_stages,
    plan_of,
    problem_of,
    squeezed_plan,
)
from ranks_in_words import bytes_between, check_rank, check_senders, check_tile
from strategies import loose_problems, options, problems, sides_of, squeezes
from tiers import examples

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = [
    pytest.mark.full,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(
        not BROWSER, reason="no Chromium on the PATH; install it, as with 'make tools'"
    ),
]
H100 = sp.Topology.preset("h100")
on_every_screen = pytest.mark.parametrize(
    ("width", "scheme"), [(360, "light"), (360, "dark"), (1280, "light"), (1280, "dark")]
)


def html_of(plan):
    return plan_document(PlanView(plan), "html")


def ends(shape, mesh, *placements):
    return [sp.Layout(shape, mesh, text) for text in placements]


@functools.cache
def page_of(name):
    if name == "layout":
        return layout_document(sp.Layout((1000, 8), "dp=4", "C(0,2)"), "html")
    return html_of(plan_named(name))


@functools.cache
def plan_named(name):
    if name == "model":
        job = sp.Job.load(Path(__file__).parents[2] / "examples" / "llama3-70b.toml")
        return job.plan()
    if name == "large":
        return plan_of(problem_of([16384, 16384], [16384], "S(0)", "S(1)"), objective="bytes")
    if name == "limited":
        move = ends((8191, 8191), "dp=4,tp=8", "P,S(0)", "S(1),R")
        return sp.plan(*move, topology=H100, memory_limit="8MiB")
    if name == "experts":
        names = [
            f"model.layers.{a}.mlp.experts.{b}.up_proj.weight" for a in range(3) for b in range(3)
        ]
        names += [
            "model.layers.0.input_layernorm.weight",
            "model.norm.weight",
            "block.k",
            "block.v",
        ]
        return sp.plan_many(dict.fromkeys(names, ends((4, 4), "2", "S0", "S1")))
    if name == "above":
        big, tiny = ends((2048, 2048), "4", "S0", "S1"), ends((8,), "4", "P", "R")
        return sp.plan_many({"big": big, "tiny": tiny})
    if name == "list":
        tensors = {f"w{n}": ends((4, 2 * n), "2", "S0", "S1") for n in range(1, 15)}
        return sp.plan_many(tensors)
    if name == "rounds":
        return sp.plan(*ends((4096, 4096), "4,8", "P,S0", "S1,R"), memory_limit="4M")
    return sp.plan(*ends((8192, 8192), "dp=4,tp=8", "P,P", "S(1),R"), topology=H100)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page. Afterwards there must have been no error and no other request."""
    page, path, faults = browser.new_page(), tmp_path / "plan.html", []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(html, width=1280, scheme="light"):
        path.write_text(html, encoding="utf-8-sig")
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        page.wait_for_selector("#picked h3, iframe", timeout=20_000)
        return page

    yield open_page
    page.close()
    assert faults == []


def tab_to(page, selector, key="Tab"):
    for _ in range(200):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"{key} never reaches {selector}")


def type_into(page, selector, text):
    tab_to(page, selector)
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text(text)


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"] + 1


def check_it_is_usable(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    # The pictures' thousands of shapes hold nothing to check, and would take most of the time.
    found = Axe().run(page, {"exclude": ["svg *"]}).response["violations"]
    serious = [one for one in found if one["impact"] in ("serious", "critical")]
    assert [(one["id"], one["nodes"][0]["html"]) for one in serious] == []


def colours(page, rank):
    blocks = page.get_by_label(f"rank {rank}", exact=True).locator("rect")
    return set(blocks.evaluate_all("all => all.map(one => one.getAttribute('fill'))"))


def test_stepping_and_picking(opened):
    page = opened(html_of(plan_of(problem_of([4096, 4096], [2, 2], "P,S(0)", "S(1),R"))))
    assert "this only equals 'one axis at a time'" in page.inner_text("#answer")
    assert page.locator("#tensor text").all_text_contents() == ["+0,2", "+1,3"]
    assert "url(#pending)" in colours(page, 0)
    before = (colours(page, 0) | colours(page, 1)) - {"url(#pending)"}
    page.get_by_label("Next layout").click()
    assert page.locator("#tensor text").all_text_contents() == ["0", "2", "1", "3"]
    page.keyboard.press("ArrowRight")
    assert page.locator("#tensor text").all_text_contents() == ["=0,1", "=2,3"]
    assert colours(page, 3) == before and len(before) == 2

    page.get_by_label("rank 3", exact=True).click()
    assert page.locator("#picked p").all_inner_texts()[-3:] == [
        "sends 16 MiB to rank 2",
        "receives 16 MiB from rank 2",
        "holds 32 MiB: 4096x2048 at [0:4096, 2048:4096]",
    ]
    assert page.locator("#matrix title").count() == 4
    page.get_by_label("Show the whole plan").check()
    assert "rank 1 to rank 3: 16 MiB" in page.locator("#matrix title").all_text_contents()


@on_every_screen
def test_a_pending_sum_by_keyboard(opened, width, scheme):
    page = opened(page_of("sum"), width, scheme)
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert paper == {"light": "rgb(255, 255, 255)", "dark": "rgb(20, 24, 29)"}[scheme]
    time, why = page.locator("#answer p").all_inner_texts()
    assert time.startswith("Takes") and time.endswith("limited by the NICs between nodes.")
    assert "as fast as 'one axis at a time'" in why and "between nodes, not 6 GiB" in why
    assert is_on_screen(page, "#answer")
    assert "+0-31" in page.text_content("#tensor") and "+ these ranks" in page.inner_text("#notes")

    tab_to(page, "#next")
    for _ in range(3):  # past the last layout, where the button must keep the focus
        page.keyboard.press("Enter")
    assert page.inner_text("#placed").startswith("target: S(1),R on mesh 4x8 (dp, tp)")
    assert page.evaluate("document.activeElement.id") == "next"
    tab_to(page, "[aria-label='rank 30']")
    page.keyboard.press("Enter")
    assert page.inner_text("#picked").startswith(
        "Rank 30 on node 3\nSource P(sum),P(sum) (dp=3, tp=6)"
    )
    tab_to(page, "#whole")
    check_it_is_usable(page)


@on_every_screen
def test_a_model_by_keyboard(opened, width, scheme):
    page = opened(page_of("model"), width, scheme)
    said, rows = page.inner_text("#answer"), page.locator("#rows button")
    assert "bytes sent: layers.*.gate, layers.*.up (160 tensors" in said
    assert "single one is embed" in said and "into rank 512 on node 64, with 16.43 GiB" in said
    assert "17.64 GB" in page.inner_text("#totals") and "2.258 TB" in page.inner_text("#totals")
    tab_to(page, "#rows tr:last-child button")
    page.keyboard.press("Space")
    assert "161 x 8192 bfloat16" in page.inner_text("#chosen h3")
    tab_to(page, "#chosen summary")
    page.keyboard.press("Enter")
    assert "layers.79.mlp_norm" in page.inner_text("#chosen")

    tab_to(page, "#totals .scroll", "Shift+Tab")
    type_into(page, "#search", "layers.*.k, layers.*.v")
    assert page.inner_text("#found").startswith("160 tensors")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text("layers.{i}.k")
    assert page.inner_text("#found").startswith("80 tensors")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text("layers.17.k")
    assert rows.all_inner_texts() == ["layers.17.k"]
    assert page.inner_text("#found") == "1 tensor, 256 MiB sent."  # 16 MiB to each of 16 replicas
    type_into(page, "#rank", "521")
    assert "receives 2 MiB: 32 KiB from each of ranks 1,9..505" in page.inner_text("#picked")
    assert "1,9..505 means the ranks from 1 to 505 in steps of 8" in page.inner_text("#picked")
    assert is_on_screen(page, "#picked h3")
    check_it_is_usable(page)


def test_long_names_are_found_and_leave_room_for_their_bytes(opened):
    page = opened(html_of(in_stages()), 360)
    box = page.locator("#rows tr:first-child td:nth-child(2)").bounding_box()
    assert box["x"] + box["width"] <= 360
    for query, count in (STAGE_TITLES | STAGE_QUERIES).items():
        page.fill("#search", query)
        assert page.inner_text("#found").startswith(f"{count} tensor"), query


@on_every_screen
def test_any_of_16384_ranks_can_be_looked_up(opened, width, scheme):
    assert len(page_of("large").encode()) < 2**20
    page = opened(page_of("large"), width, scheme)
    type_into(page, "#rank", "9001")
    said = page.inner_text("#picked")
    assert "1x16384 at [9001:9002, 0:16384]" in said and "16384x1 at [0:16384, 9001:9002]" in said
    assert "4 B to each of ranks 0-9000,9002-16383" in said
    assert is_on_screen(page, "#picked")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.keyboard.insert_text("0")
    assert page.inner_text("#picked") == "There is no rank 90010. Type one of the ranks 0-16383."


@on_every_screen
def test_one_layout_is_a_page_whose_merged_tiles_look_merged(opened, width, scheme):
    page = opened(page_of("layout"), width, scheme)
    assert page.locator("#tensor text").all_text_contents()[:5] == ["0", "1", "2", "3", "0"]
    blocks = page.get_by_label("rank 0", exact=True).locator("rect")
    drawn = blocks.evaluate_all(
        "all => all.map(b => [b.getAttribute('opacity'), b.getAttribute('fill')])"
    )
    whole, partly = (
        {fill for opacity, fill in drawn if (opacity == "1") == full} for full in (True, False)
    )
    assert len(whole) == len(partly) == 1 and whole != partly
    type_into(page, "#rank", "2")
    assert "250x8 at [4:6 & 12:14 .. 996:998, 0:8]" in page.inner_text("#picked")
    check_it_is_usable(page)


def test_a_plan_just_above_the_floor_says_so(opened):
    page = opened(page_of("above"))
    # Each of 4 ranks sends its 32 bytes to 3 others, where reducing first takes half as many.
    assert "192 B above the floor" in page.inner_text("#totals")
    assert page.inner_text("#totals tbody tr").endswith(">1x")


def test_marks_rounds_and_the_limit_are_explained(opened):
    page = opened(page_of("rounds"), 360)
    assert "+0,8..24" in page.locator("#tensor text").all_text_contents()
    assert "0,8..24 means the ranks from 0 to 24 in steps of 8" in page.inner_text("#notes")
    assert "Runs in 8 rounds" in page.inner_text("main")
    assert "the top is the limit, 4 MiB" in page.inner_text("#memory")
    tab_to(page, "#tile-list summary")
    page.keyboard.press("Enter")
    page.wait_for_selector("#tiles p")
    assert page.locator("#tiles p").all_inner_texts()[-1] == "[3584:4096, 0:4096] +7,15..31"


@on_every_screen
def test_every_row_of_a_long_list_can_be_reached(opened, width, scheme):
    page = opened(page_of("list"), width, scheme)
    assert page.locator("#rows tr:visible").count() == 12
    tab_to(page, "#more")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#chosen") == "w1: 1 x 4x2 float32"


def step_row(page):
    return page.locator("#step-rows td").all_inner_texts()


def test_a_tensor_has_its_own_steps_and_the_time_that_it_takes_alone(opened):
    page = opened(page_of("model"))
    serve = sp.Mesh((16, 8), ranks=range(512, 640))
    move = sp.Layout((1024, 8192), "64,8", "_S(0,8),S(0)"), sp.Layout((1024, 8192), serve, "R,S(0)")
    alone = sp.plan(*move, "bfloat16", topology=H100).cost.seconds
    for name in ("layers.0.k", "layers.17.k"):
        page.fill("#search", name)
        assert f"256 MiB, {alone * 1e6:.4g} us if moved alone" in page.inner_text("#graph")
        # Each of 8 ranks of a replica takes an eighth of 16 MiB.
        assert step_row(page)[4:] == ["2 MiB", "2 MiB", f"{alone * 1e6:.4g} us"]
    page.fill("#search", "layers.{0-9}.k")
    assert f"{alone * 1e4:.4g} ms if moved one by one" in page.inner_text("#graph")
    assert step_row(page)[4:] == ["20 MiB", "2 MiB", f"{alone * 1e4:.4g} ms"]


@pytest.mark.parametrize("name", ["sum", "limited", "above"])
def test_its_table_of_steps_is_the_terminals(opened, name):
    plan = plan_named(name)
    rows = step_rows(PlanView(plan).tensor_groups[0])
    assert step_row(opened(page_of(name))) == [cell for row in rows for cell in row]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("model", {"layer 17 k": 1, "k layer 17": 1, "LAYERS.17.K": 1, "Layers.*.K": 80}),
        ("model", {"k_proj": 80, "model.layers.3.mlp.up_proj.weight": 1, "norm": 161, "emb": 1}),
        ("experts", {"layer 1 expert 2": 1, "layers.1": 3, "norm": 2, "k": 1, "UP_PROJ": 9}),
    ],
)
def test_natural_queries_find_their_tensors(opened, name, counts):
    page = opened(page_of(name))
    for query, count in counts.items():
        page.fill("#search", query)
        assert page.inner_text("#found").startswith(f"{count} tensor"), query
        if query == "layer 1 expert 2":
            assert page.inner_text("#chosen").startswith("model.layers.1.mlp.experts.2.")


def test_a_whole_name_has_a_row_of_its_own_and_a_miss_shows_no_tensor(opened):
    page = opened(page_of("model"))
    page.fill("#search", "norm")
    assert page.locator("#rows td:nth-child(3)").all_inner_texts() == ["1", "161"]
    for query in ("layer 80 k", "no such tensor", "(["):
        page.fill("#search", query)
        assert page.inner_text("#found").startswith("No tensor matches"), query
        assert not page.is_visible("#chosen") and not page.is_visible("#matrix")
    page.fill("#search", "head")
    assert page.is_visible("#matrix") and page.inner_text("#chosen").startswith("head: 1 x")


def test_a_memory_limit_is_named_as_the_cause(opened):
    said = opened(page_of("limited")).locator("#answer p").all_inner_texts()
    plan = plan_named("limited")
    free = sp.plan(*ends((8191, 8191), "dp=4,tp=8", "P,S(0)", "S(1),R"), topology=H100)
    assert said[0].endswith(f"memory limit of 8 MiB, which forces {plan.steps[0].rounds} rounds.")
    assert said[1].startswith(f"Without the limit it would take {duration(free.cost.seconds)}")
    assert said[2].startswith(f"NCCL's buffers take up to {size(plan.cost.connection_bytes)} more")
    assert "NaN" not in " ".join(said) and "pad" not in " ".join(said)


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["model", "layout"])
def test_picking_a_rank_moves_nothing_from_under_the_pointer(opened, name, width):
    page = opened(page_of(name), width)
    tiles, squares = page.locator("#mesh button"), page.locator("#matrix rect:has(title)")
    controls = [tiles.last, tiles.nth(1)] + [squares.last, squares.first] * (name == "model")
    for control in controls:
        control.scroll_into_view_if_needed()
        box, before = control.bounding_box(), page.inner_text("#picked h3")
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert page.inner_text("#picked h3") != before
        assert control.bounding_box() == pytest.approx(box, abs=1)
    tiles.nth(2).focus()
    box = tiles.nth(2).bounding_box()
    page.keyboard.press("Enter")
    assert tiles.nth(2).bounding_box() == box
    assert tiles.nth(2).evaluate("tile => tile === document.activeElement")


def test_a_typed_rank_is_that_rank_or_a_clear_error(opened):
    page = opened(page_of("model"))
    field = page.locator("#rank")

    def shown_after(keys):
        page.click("h1")
        field.click()
        box = field.bounding_box()
        page.keyboard.type(keys)
        assert field.bounding_box() == box
        return page.inner_text("#picked").splitlines()[0], field.get_attribute("aria-invalid")

    assert shown_after("5") == ("Rank 5 on node 0", "false")
    assert shown_after("17") == ("Rank 17 on node 2", "false")
    for mend in (
        lambda: field.fill(""),
        page.locator("#mesh button").first.click,
        page.locator("#rows button").last.click,
    ):
        assert shown_after("1,2") == ("There is no rank 1,2. Type one of the ranks 0-639.", "true")
        mend()
        assert page.inner_text("#picked").startswith("Rank ")
        assert (field.input_value(), field.get_attribute("aria-invalid")) == ("", "false")


_TABLES = """() => [...document.querySelectorAll(".scroll")].map((frame) => [
  frame.querySelector("table").offsetWidth > frame.clientWidth + 1,
  getComputedStyle(frame, "::before").content.includes("Scroll"),
])"""


def test_just_the_tables_that_do_not_fit_say_that_they_scroll(opened):
    page = opened(page_of("model"), 360)
    page.wait_for_selector(".clipped")
    tables = page.evaluate(_TABLES)
    assert [True, True] in tables and [True, False] not in tables
    page.set_viewport_size({"width": 1280, "height": 700})
    page.wait_for_selector(".clipped", state="detached")
    assert not any(map(any, page.evaluate(_TABLES)))


@pytest.mark.parametrize("width", [360, 1280])
def test_every_bar_and_block_of_16384_ranks_is_visible(opened, width):
    page = opened(page_of("large"), width)
    sizes = "all => all.map(one => Math.min(one.offsetWidth, one.offsetHeight))"
    assert min(page.locator(".bars i, .phases i").evaluate_all(sizes)) >= 2
    strokes = "all => all.map(one => getComputedStyle(one).stroke)"
    assert set(page.locator("#mesh rect").evaluate_all(strokes)) == {"rgb(28, 33, 40)"}


def test_notation_and_terms_are_explained_in_place(opened):
    page = opened(page_of("model"))
    meaning = "S(0)[1],S(0)[0]: dim 0 is split over tp, and each part again over dp."
    assert page.inner_text("#meaning") == meaning
    page.get_by_label("Next layout").click()
    assert page.inner_text("#meaning").endswith("split over tp; it is copied over replica.")
    assert "The floor is a lower bound" in page.inner_text("#totals")
    assert "A phase is" in page.inner_text("#layouts") and "Scratch is" in page.inner_text(
        "#memory"
    )


@pytest.mark.parametrize("name", ["sum", "limited", "model"])
def test_a_baseline_has_one_name(opened, name):
    page = opened(page_of(name))
    names = page.locator("#routes td:first-child").all_inner_texts()[1:-1]
    assert sum(name in page.inner_text("#answer") for name in names) == 1
    assert all(f"{name}: " in page.inner_text("#routes") for name in names)
    assert "plain route" not in page.inner_text("main")


_EVERYTHING_SAID = """ranks => {
  const texts = (which) => [...document.querySelectorAll(which)].map((one) => one.textContent);
  const [input, list] = ["rank", "tile-list"].map((id) => document.getElementById(id));
  const buttons = [...document.querySelectorAll("#graph button")];
  list.open = true;
  const tiles = [buttons[0], buttons.at(-1)].map((button) => {
    button.click();
    return [...texts("#tensor title"), ...texts("#tiles p")];
  });
  const said = ranks.map((rank) => {
    input.value = rank;
    input.dispatchEvent(new Event("input"));
    return texts("#picked p.line, #picked .line p").join("\\n");
  });
  return [tiles, said];
}"""
_ON_NODES = {"topology": sp.Topology(ranks_per_node=4)}


# Shrinking a failure would open hundreds of pages.
@examples(25, phases=[Phase.explicit, Phase.generate])
@example(problem_of([1001, 5], [2, 3], "C(0,2),R", "C(0,7),C(0,3)"), _ON_NODES, 1)
@example(problem_of([96], [4, 3], "R,S(0)", "R,C(0,5)", dst_ranks=range(6, 18)), _ON_NODES, 1)
@given(problems() | loose_problems(), options(), squeezes())
def test_what_it_says_of_ranks_and_tiles_is_true(opened, problem, chosen, squeeze):
    plan, sides = squeezed_plan(problem, squeeze, **chosen), sides_of(problem)
    tiles, said = opened(html_of(plan)).evaluate(_EVERYTHING_SAID, list(plan.participants))
    sent = bytes_between(plan, problem["dtype"])
    for rank, text in zip(plan.participants, said, strict=True):
        check_rank(text, rank, sides, sent)
        check_senders(text, rank, sides, problem["dtype"])
    for side, texts in zip(sides, tiles, strict=True):
        assert texts
        for text in texts:
            check_tile(text, side)


def test_a_models_peers_add_up_over_its_tensors(opened):
    src, dst = (
        sp.Layout((8, 6), "3,2", "R,S0"),
        sp.Layout((8, 6), sp.Mesh((2,), ranks=[6, 7]), "S1"),
    )
    plan = sp.plan_many({f"w{n}": (src, dst) for n in range(7)})
    sides = sides_of(problem_of([8, 6], [3, 2], "R,S(0)", "S(1)", dst_mesh=[2], dst_ranks=[6, 7]))
    _, said = opened(html_of(plan)).evaluate(_EVERYTHING_SAID, list(range(8)))
    for rank, text in enumerate(said):
        check_rank("\n".join(text.splitlines()[:-3]), rank, sides, bytes_between(plan, "float32"))


def test_an_adjoint_sends_the_other_way(opened):
    problem = problem_of([6, 4], [2], "S(0)", "R", dst_mesh=[3], dst_ranks=[1, 2, 3])
    plan = adjoint_of(plan_of(problem))
    _, said = opened(html_of(plan)).evaluate(_EVERYTHING_SAID, list(range(4)))
    for rank, text in enumerate(said):
        check_rank(text, rank, sides_of(problem)[::-1], bytes_between(plan, "float32"))


def test_boxes_that_overlap_are_shown_whole(opened):
    boxes = {0: [((0,), (5,))], 1: [((3,), (7,)), ((8,), (9,))]}
    halos = sp.Layout.from_boxes((10,), boxes, strict=False)
    page = opened(html_of(sp.plan(sp.Layout((10,), "2", "S0"), halos)))
    _, (_, said) = page.evaluate(_EVERYTHING_SAID, [0, 1])
    assert "receives 8 B from rank 0\nholds 20 B: 4 at [3:7]; 1 at [8:9]" in said


def test_names_stay_text(opened):
    page = opened(html_of(awkward_plan()))
    page.fill("#search", AWKWARD)
    for where in ("#rows", "#chosen", "#placed", "#picked"):
        assert AWKWARD in page.inner_text(where)
    assert page.evaluate("[typeof x, document.scripts.length]") == ["undefined", 2]


def test_inside_a_notebook(opened):
    frame = opened(awkward_plan()._repr_html_()).frame_locator("iframe")
    frame.locator("#picked h3").wait_for()
    frame.get_by_label("Next layout").click()
    assert frame.locator("#placed").inner_text().startswith(f"target: S(1) on mesh 2 ({AWKWARD})")
