"""The page, in a real Chromium."""

import shutil
from pathlib import Path

import pytest
from synthetic import FORWARD, Script, own, together
from toys import doing, fit

from lightning_prof import Capture, SimpleProfiler, record
from lightning_prof.cli.main import main
from lightning_prof.report import charts
from lightning_prof.store.state import Call

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\">{{ 7*7 }}"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def visit(browser):
    problems, pages = [], []

    def go(html, **options):
        Path("page.html").write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.endswith("page.html") or problems.append(request.url))
        page.goto(Path("page.html").absolute().as_uri())
        return page

    yield go
    for page in pages:
        page.close()
    assert problems == []


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 390])
def test_layers_are_drawn_against_steps(visit, width):
    from playwright.sync_api import expect

    def work(loop, index):
        if index == 4:
            model.net[2].bias.data.fill_(float("nan"))

    model = doing(work)
    model.net.add_module(HOSTILE.replace(".", ""), type(model.net[1])())
    fit(profiler := SimpleProfiler(captures=[Capture("tensors", start=2, steps=4)]), model)
    page = visit(profiler.run.to_html(), viewport={"width": width, "height": 900})
    expect(page.locator("#verdict li").first).to_contain_text("The losses before it")
    expect(page.locator("#layer-grid tbody th").first).to_have_text("net.0.weight")
    page.locator("#layer-choice").select_option("Standard deviation of the output")
    cells = page.locator("#layer-grid tbody tr").nth(2).locator("td")
    cells.nth(2).click()
    expect(page.locator("#layer-value")).to_have_text("net.2, step 4: nan")
    expect(cells.nth(2)).to_have_css("background-color", "rgb(220, 38, 38)")
    expect(page.locator("#layer-grid")).to_contain_text("<img src=x")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def stalled():
    return (
        Script()
        .train(200, {FORWARD: lambda step: 3 if step == 97 else 0.0065}, epochs=2)
        .memory(lambda share: 500)
        .run()
    )


@pytest.mark.browser
def test_zoom_and_sorting_work_by_mouse_and_keyboard(visit):
    from playwright.sync_api import expect

    page = visit(stalled().to_html())
    expect(page.locator("#verdict")).to_contain_text("step 97")
    expect(page.locator("#range")).to_have_text("steps 0 to 399")
    page.locator("#step-chart").press("+")
    expect(page.locator("#range")).to_have_text("steps 100 to 299")
    page.get_by_role("button", name="All", exact=True).press("Enter")
    expect(page.locator("#range")).to_have_text("steps 0 to 399")
    box = page.locator("#step-chart .u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=4)
    page.mouse.up()
    expect(page.locator("#range")).to_contain_text("steps 200 to")
    expect(page.locator("#slow-step")).to_contain_text("Net.training_step, 3 s")
    page.locator("#slow-choice").select_option(index=1)
    expect(page.locator("#slow-step")).to_contain_text("Net.training_step, 6.5 ms")
    page.locator("#actions").get_by_role("button", name="name").press("Enter")
    page.locator("#actions").get_by_role("button", name="name").press("Enter")
    expect(page.locator("#actions tbody th").first).to_have_text("training_step")
    page.locator("#actions").get_by_role("button", name="median").click()
    expect(page.locator("#actions tbody th").first).to_have_text("train loop")
    assert page.locator("#ranks, #modules, #operators, .flame").count() == 0


@pytest.mark.browser
def test_a_real_run_with_captures_keeps_names_as_text(visit):
    def work(loop, index):
        with record(HOSTILE):
            sum(range(200_000))

    captures = [Capture("torch", start=2, steps=2), Capture("sample", start=5, steps=5)]
    fit(profiler := SimpleProfiler(captures=captures), doing(work), batches=14)
    page = visit(profiler.run.to_html())
    assert (page.title(), page.locator("img").count()) == ("FIT Profiler Report", 0)
    assert HOSTILE in page.locator("#actions").inner_text()
    assert "net.0" in page.locator("#modules").inner_text()
    assert "aten::addmm" in page.locator("#operators").inner_text()
    frames = page.locator(".flame button").count()
    page.locator(".flame button", has_text="<record ").first.click()
    assert 0 < page.locator(".flame button").count() < frames


@pytest.mark.browser
def test_lines_are_in_the_verdict_a_table_and_a_flame_graph_as_text(visit):
    copying = (FORWARD, 0.8, own(7, HOSTILE), Call("copy", "deepcopy"))
    script = Script().train(200, {FORWARD: 0.03}).sampled(copying, (FORWARD, 0.2, own(8, "self.net(x)")))
    page = visit(script.run().to_html(), viewport={"width": 390, "height": 800})
    assert page.locator("#verdict .stack").inner_text() == f"at train.py:7  {HOSTILE}"
    assert "Training stays the same." in page.locator("#verdict").inner_text()
    assert HOSTILE in page.locator("#lines").inner_text()
    assert (page.locator("img").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 390)
    page.locator(".flame button", has_text="copy.deepcopy").click()
    assert page.locator(".flame button", has_text="self.net(x)").count() == 0


@pytest.mark.browser
@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(246, 247, 249)"), ("dark", "rgb(16, 20, 27)")])
def test_it_fits_a_phone_in_both_schemes(visit, scheme, background):
    run = together(*(Script(rank, 3).train(60).memory(lambda share: 500) for rank in range(3)))
    page = visit(run.to_html(), viewport={"width": 360, "height": 700}, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    page.locator("#heat").hover()
    assert "Rank 1" in page.locator("#heat-value").inner_text()


@pytest.mark.browser
def test_a_notebook_shows_it_in_a_frame(visit):
    assert "step 97" in visit(stalled()._repr_html_()).frame_locator("iframe").locator("#verdict").inner_text()


@pytest.mark.browser
def test_the_comparison_page(visit):
    main(["compare", Script().train().save("a"), Script().train(200, {HOSTILE: 0.02}).save("b"), "--html", "both.html"])
    text = visit(Path("both.html").read_text()).locator(".finding").inner_text()
    assert text.startswith("B is slower: +100.0%")
    assert HOSTILE in text


def test_grouped_steps_keep_their_spikes(monkeypatch):
    monkeypatch.setattr(charts, "MOST_POINTS", 20)
    drawn = charts.step_times(stalled(), 0.02)
    assert (len(drawn["slowest"]), max(drawn["slowest"]), drawn["stalls"]) == (20, 3014, [97])
    assert drawn["epochs"] == [(1, 200)]
