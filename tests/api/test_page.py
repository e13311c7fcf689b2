"""The HTML page, in headless Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import shardplan as sp

from cases import AWKWARD, awkward_plan, plan_of, problem_of

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(
    not BROWSER, reason="no Chromium on the PATH; install it, as with 'apt-get install chromium'"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a plan's page. Afterwards there must have been no error and no other request."""
    page, path, problems = browser.new_page(), tmp_path / "plan.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def open_page(plan, in_a_notebook=False):
        if in_a_notebook:
            path.write_text(plan._repr_html_(), encoding="utf-8-sig")
        else:
            sp.study.draw(plan, path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def colours(page, rank):
    blocks = page.get_by_label(f"rank {rank}", exact=True).locator("rect")
    return {block.get_attribute("fill") for block in blocks.all()}


def test_stepping_and_picking(opened):
    page = opened(plan_of(problem_of([4096, 4096], [2, 2], "P,S(0)", "S(1),R")))
    assert page.locator("#tensor text").all_text_contents() == ["+0,2", "+1,3"]
    assert "url(#pending)" in colours(page, 0)
    before = (colours(page, 0) | colours(page, 1)) - {"url(#pending)"}
    page.get_by_label("Next layout").click()
    assert page.locator("#tensor text").all_text_contents() == ["0", "2", "1", "3"]
    page.keyboard.press("ArrowRight")
    assert page.locator("#tensor text").all_text_contents() == ["=0,1", "=2,3"]
    assert colours(page, 3) == before and len(before) == 2

    page.get_by_label("rank 3", exact=True).click()
    assert page.locator("#picked p").all_inner_texts() == [
        "rank 3 holds 4096x2048 at [0:4096, 2048:4096] (32 MiB)",
        "step 2 sends 16 MiB to rank 2",
        "step 2 receives 16 MiB from rank 2",
    ]
    assert page.locator("#matrix title").count() == 4
    page.get_by_label("Show the whole plan").check()
    assert "rank 1 to rank 3: 16 MiB" in page.locator("#matrix title").all_text_contents()


def test_light_and_dark(opened):
    page, papers = opened(plan_of(problem_of([8], [1], "S(0)", "R"))), []
    page.keyboard.press("ArrowRight")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        papers.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert papers == ["rgb(255, 255, 255)", "rgb(20, 24, 29)"]


def test_a_model_lists_its_costliest_tensors_first(opened):
    page = opened(sp.Job.load(Path(__file__).parents[2] / "examples" / "llama3-70b.toml").plan())
    rows = page.locator("#tensors tbody tr")
    assert rows.first.inner_text().startswith("layers.*.gate, layers.*.up\t160")
    assert "17.64 GB" in page.inner_text("#totals") and "2.258 TB" in page.inner_text("#totals")
    rows.last.click()
    assert "161 x 8192 bfloat16" in page.inner_text("#family")
    page.get_by_label("ranks 624-639").click()
    assert page.inner_text("#picked").startswith("ranks 624-639 hold nothing")


def test_names_stay_text(opened):
    page = opened(awkward_plan())
    for where in ("#tensors", "#family", "#placed"):
        assert AWKWARD in page.inner_text(where)
    assert page.evaluate("[typeof x, document.scripts.length]") == ["undefined", 2]


def test_inside_a_notebook(opened):
    frame = opened(awkward_plan(), in_a_notebook=True).frame_locator("iframe")
    frame.get_by_label("Next layout").click()
    assert frame.locator("#placed").inner_text().startswith(f"target: S(1) on mesh 2 ({AWKWARD})")
