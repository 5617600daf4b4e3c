import pytest

import graphkiln
from graphkiln.profiling.pages import advice_page, profile_page
from graphkiln.profiling.rooflines import gpu_roofline
from tests import tools
from tests.cuda import models as gpu_models
from tests.onnx_models import random
from tests.profiling import models
from tests.profiling.pages.browser import started

ROWS = "#kernels tbody tr[tabindex]:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    with started() as each:
        yield each


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and sees afterwards that it asked for nothing and had no error."""
    path = tmp_path / "page.html"

    def opened(text, **size):
        path.write_text(text, "utf-8")
        browser.open(path, **size)
        return browser

    yield opened
    assert (
        browser.evaluate("/NaN|undefined|Infinity/.test(document.querySelector('main').innerHTML)")
        is False
    )
    assert browser.complaints == []
    assert browser.requests == [path.as_uri()]


def page_of(model, feeds, title="model", **arguments):
    profile = graphkiln.profile(model, feeds, runs=1, **(arguments or {"trace": True}))
    return profile, profile_page(profile, model, title)


def test_the_profile_is_drawn_and_can_be_explored(show):
    model = models.compiled_layers()
    profile, text = page_of(model, models.rows(900), trace=True, metrics="flop_count_sp")
    page = show(text)
    assert len(page.each("#roofline circle")) == len(page.each(ROWS)) == 2
    assert len(page.each("#timeline .mark:not(.span)")) <= len(profile.launches) == 3
    assert page.each("#arena .buffer")
    assert "a matrix product needs it stored" in page.each(".why")
    assert "flop_count_spcomputed" in page.each("th")

    def names():
        return page.each(f"{ROWS} code")

    assert names() == [kernel.name for kernel in profile.kernels]
    for rising in (True, False):
        page.click("th:first-child")
        assert names() == sorted(names(), reverse=not rising)

    page.click(f"{ROWS}:last-of-type, {ROWS}:nth-last-of-type(2)")
    assert "first" in page.each(".details:not([hidden])")[0]
    page.mouse("mouseMoved", *page.middle("#roofline circle"))
    assert "of the roofline" in page.each("#tip:not([hidden])")[0]
    assert len(page.each("tr.lit")) == 1

    whole, (x, y) = page.each("#timeline text"), page.middle("#timeline")
    page.mouse("mousePressed", x, y)
    page.mouse("mouseReleased", x + 60, y)
    assert page.each("#timeline text") != whole
    page.click("#timeline", clicks=2)
    assert page.each("#timeline text") == whole

    page.click("#filter")
    page.call("Input.insertText", text="THIRD")
    assert names() == [models.by_node(profile, "third").name]


def test_names_stay_text(show):
    model = graphkiln.compile(models.layers(models.HOSTILE, "<b>$n"), buffer_optimize=False)
    page = show(page_of(model, {}, title=models.HOSTILE[1])[1])
    assert page.each("img, b") == []
    assert all(name in page.each("#kernels")[0] for name in models.HOSTILE)
    assert page.each("h1")[0].startswith("</script><img")


def test_a_loop_with_sizes_from_data_fits_a_phone(show):
    page = show(page_of(models.loop(), {"turns": 2000})[1], width=400)
    assert "n/a" in page.each("td")
    assert len(page.each("#timeline .mark")) < 2000
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_run_without_kernels(show):
    assert show(page_of(models.copy(), {"x": random(0)})[1]).each(ROWS) == []


def test_a_simulated_profile_shows_no_times(show):
    tools.require("valgrind")
    model = models.compiled_layers(target=models.SIMULATED)
    page = show(page_of(model, models.rows(2), simulate=True)[1])
    assert page.each("#roofline-card, #timeline-card", "x.hidden") == [True, True]
    assert "gld_transactionssimulated" in page.each("th")
    assert len(page.each("#arena .buffer")) == 2


@pytest.mark.parametrize("has_roofline", [True, False])
def test_a_profile_of_a_gpu_has_no_threads(show, gpu, monkeypatch, has_roofline):
    def refuse(*_, **__):
        raise graphkiln.TargetError("there is no Triton.")

    if not has_roofline:
        monkeypatch.setattr(gpu_roofline, "compile_model", refuse)
    page = show(page_of(gpu_models.on_gpu(models.layers()), models.rows(20))[1])
    assert page.each("#roofline-card, #timeline-card", "x.hidden") == [not has_roofline, False]
    assert ("not measured: there is no Triton" in page.each("#notes")[0]) != has_roofline
    assert "thread 0" not in page.each("#timeline text")
    assert len(page.each("#timeline .mark")) == 3
    assert len(page.each("#arena .buffer")) == 2


@pytest.mark.parametrize("limit", [10, 1e-9])
def test_the_advice_is_drawn(show, limit):
    advice = graphkiln.advise_batch(
        models.compiled_layers(), max_latency=limit, max_batch=5, budget=1
    )
    page = show(advice_page(advice, "model"))
    assert len(page.each("#throughput .mark")) == len(page.each("#latency .mark")) == 5
    assert page.each("#recommendation") == [advice.recommendation]
    assert page.each("tr.advised td:first-child") == ([str(advice.batch)] if limit == 10 else [])
