"""The report's page, in a real browser."""

import runpy
import shutil

import pytest
import torch

import npu_inductor

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
MARKUP = "<img src=x onerror=document.title='broken'>"
SOURCE = f"""
import torch

def function(x):
    y = torch.cond(x.sum() > 0, inner, lambda x: x @ x, (x,))
    return torch.linalg.det(y.sin() + 1)  # </template></script>{MARKUP} "&amp;

def inner(x):
    return torch.cond(x.max() > 1, lambda x: x.cos() @ x, lambda x: x.exp(), (x,))
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """It must ask for nothing but files, and raise no error."""
    opened, complaints = browser.new_page(viewport={"width": 1280, "height": 900}), []
    opened.set_default_timeout(60_000)
    opened.on("pageerror", complaints.append)
    opened.on("request", lambda request: request.url.endswith("report.html") or complaints.append(request.url))
    yield opened
    opened.close()
    assert not complaints


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / f"{MARKUP}.py"
    path.write_text(SOURCE)
    options = {"target": "ascend", "branches": "host"}
    return npu_inductor.explain(runpy.run_path(str(path))["function"], torch.ones(8, 8), options=options)


def show(page, report, tmp_path):
    report.to_html(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_selector(".graph path", state="attached")


def test_the_graph_and_a_click_on_a_kernel(page, report, tmp_path):
    show(page, report, tmp_path)
    assert page.locator(".graph .branch .branch .step.kernel", has_text="exp").count() == 1
    assert page.locator(".graph .branch .step.library").count() == 2
    assert "no lowering" in page.locator(".step.eager").inner_text()

    page.locator(".step.kernel", has_text="sin").click()
    kernel = next(kernel for kernel in report.kernels if "aten.sin.default" in kernel.ops)
    assert page.locator("#details .source").text_content().strip() == kernel.source.strip()
    assert "def" in page.locator("#details .source .k").all_inner_texts()
    assert page.locator("#details .ir").text_content() == kernel.ir
    details = page.locator("#details").inner_text()
    for text in ("on-chip buffer", "tile", "float32[8, 8]", f"{MARKUP}.py:6", f'</script>{MARKUP} "&amp;'):
        assert text in details
    assert page.locator("path.lit").count() >= 2
    assert (page.locator("img").count(), page.title()) == (0, "npu_inductor report")


def test_it_works_inside_a_notebook(page, report):
    page.set_content(f"<p id='cell'>A notebook's own text</p>{report._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.locator(".step.eager").click()
    assert MARKUP in frame.locator("#details").inner_text()
    assert page.evaluate("getComputedStyle(document.body).display") == "block"


def test_predicated_kernels_stand_in_a_box(page, tmp_path):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x.cumsum(1), (x,))

    options = {"target": "ascend", "branches": "kernel"}
    show(page, npu_inductor.explain(function, torch.ones(64, 512), options=options), tmp_path)
    assert page.locator(".branch .step", has_text="cumsum").count() == 1
    assert page.locator(".branch .step", has_text="gt").count() == 0


@pytest.mark.slow
def test_twelve_layers_are_folded(page, tmp_path):
    def layers(x, weights):
        for weight in weights:
            x = torch.nn.functional.layer_norm(x + (x @ weight).softmax(-1) @ weight, (16,))
        return x

    report = npu_inductor.explain(layers, torch.randn(4, 16), [*torch.randn(12, 16, 16)], options={"target": "ascend"})
    show(page, report, tmp_path)
    assert page.evaluate("document.querySelector('main').scrollHeight") <= 900
    assert page.locator(".step:visible").count() <= 12
    page.locator("summary").click()
    assert page.locator(".step:visible").count() == report.launches_after == 48
