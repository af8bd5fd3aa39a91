"""`dashboard` as a real process, and its page in a real browser."""

import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from prime_rl.monitors.metrics import EVAL_REWARD, REWARD, append_row
from prime_rl.rollouts.transcripts import write_transcripts
from prime_rl.run.folder import RunFolder
from tests.dashboard_runs import HOSTILE, STORED, store_readable_run, transcript
from tests.stored_runs import store_run

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    outputs = tmp_path_factory.mktemp("outputs")
    store_readable_run(outputs / "pair/on", arm="on")
    store_run(outputs / "pair/lr=1,p=2&#", [{REWARD: 0.9}] * 3, arm="off")
    shutil.copytree(STORED / "v1", outputs / "v1")
    return outputs


@pytest.fixture(scope="module")
def url(outputs):
    def files():
        paths = (path for name in ("pair", "v1") for path in (outputs / name).rglob("*"))
        return {path: path.stat().st_mtime_ns for path in paths}

    before = files()
    command = [sys.executable, "-m", "prime_rl.entrypoints.dashboard", outputs, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(word for word in server.stdout.readline().split() if word.startswith("http://127.0.0.1:"))
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate()[1] and server.returncode == 0
    assert files() == before


@pytest.fixture
def page(browser, url):
    with browser.new_page() as page:
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
    assert not errors and all(each.startswith(url) for each in fetched)


def click_point(page, metric, line, point):
    dot = page.locator(f"[data-metric='{metric}'] g[style]").nth(line).locator("circle").nth(point)
    dot.click(force=True)  # the cursor's own dot comes to lie over it


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def test_clicks_lead_from_a_curve_to_a_tokens_mask_and_links_and_back_lead_there_too(page, url):
    page.goto(f"{url}#runs=pair/on&runs=pair/lr%3D1,p%3D2%26%23")
    expect(page.locator(f"[data-metric='{REWARD}'] path")).to_have_count(2)
    click_point(page, REWARD, 1, 2)
    expect(page.locator("#trail a")).to_have_text(["Curves", "pair/on", "Step 3"])
    expect(page.locator(".group").first.locator(".chip")).to_have_text(["0", "1", "✕"])
    page.locator(".chip").nth(1).click()
    expect(page.locator(".message h2")).to_have_text(["user", "assistant", "tool · call_0", "assistant"])
    expect(page.locator(".call")).to_have_text('calls add · call_0{"a": 2, "b": 3}')
    expect(page.locator(".stat")).to_contain_text(["1reward", "1correct", "0.25short", "+0.5advantage"])
    expect(page.locator("dd")).to_have_text(['"5"', str(2**60 + 1)])
    page.get_by_role("link", name="Tokens").click()
    page.locator(".token").last.click()
    for _ in range(2):
        expect(page.locator(".mask li > :first-child")).to_have_text(["6", "5", "4"])
        expect(page.locator(".mask li > :last-child")).to_have_text(["60%", "30%", "10%"])
        page.reload()
    expect(page.locator(".token[aria-current]")).to_have_text("5")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".mask li > :first-child")).to_have_text(["·", "!"])
    for shown in (".mask li:nth-child(3)", ".token[aria-current]:text('a')", ".call", ".group", "svg"):
        page.go_back()
        expect(page.locator(shown).first).to_be_visible()
    expect(page.locator(".runs input:checked")).to_have_count(2)


def test_metrics_are_chosen_a_drag_zooms_and_an_evals_point_opens_the_eval(page, url):
    page.goto(f"{url}#runs=pair/on")
    page.get_by_label("Filter metrics").fill("LR")
    page.locator(".metrics label:visible").click()
    expect(page.locator("figcaption b")).to_have_text(["Reward", "Held-out reward", "optim/lr"])
    dots = page.locator(f"[data-metric='{REWARD}'] g[style] circle")
    expect(dots).to_have_count(3)
    start, end = (dots.nth(at).bounding_box() for at in (1, 2))
    page.mouse.move(start["x"] + 10, start["y"])
    page.mouse.down()
    page.mouse.move(end["x"] - 10, end["y"])
    page.mouse.up()
    expect(dots).to_have_count(2)
    page.get_by_text("Steps 2 to 3").click()
    expect(dots).to_have_count(3)
    expect(page.locator("figure:has(.band) b")).to_have_text(["Held-out reward"])
    click_point(page, EVAL_REWARD, 0, 0)
    expect(page.locator("h1")).to_have_text("Eval at step 0")
    page.get_by_label("Source").select_option("sums (greedy)")
    expect(page.locator(".chip")).to_have_text(["1"])


def test_a_search_finds_a_dropped_rollout_in_a_step_and_across_the_run(page, url):
    page.goto(f"{url}#run=pair/on&step=3")
    search(page, "NO DIGITS")
    expect(page.locator(".group mark")).to_have_text(["no digits"])
    page.get_by_text("Search the run").click()
    expect(page.locator(".result b")).to_have_text(["Step 3", "Step 2"])
    page.locator(".result .entry").last.click()
    expect(page.locator("main .notice.bad")).to_have_text("Dropped: errorValueError: no digits")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".edge")).to_have_text("↵")
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".notice code")).to_have_text("trainer.keep_batches")
    page.goto(f"{url}#run=pair/on&step=three")
    expect(page.get_by_role("alert")).to_contain_text("This link is not valid")


def test_a_running_run_shows_new_steps_without_a_reload(page, url, outputs):
    page.clock.install()
    page.goto(f"{url}#runs=live")
    expect(page.locator("main .notice")).to_have_text("This dashboard doesn't serve live.")
    folder = RunFolder(store_run(outputs / "live", [{REWARD: 0.1}], max_steps=5))
    append_row(folder.metrics, {"step": 2, REWARD: 0.2})
    page.clock.fast_forward(2000)
    expect(page.locator("g[style] circle")).to_have_count(2)
    page.locator(".runs li", has_text="Step 2 of 5").get_by_text("Latest step").click()
    expect(page.locator("h1")).to_have_text("Step 1")
    write_transcripts(folder.transcript(3), [transcript(0, "fresh", 1.0)])
    page.clock.fast_forward(2000)
    expect(page.locator(".group .reply")).to_have_text("fresh")


def test_model_text_stays_text_and_every_view_fits_a_phone(page, url):
    page.set_viewport_size({"width": 390, "height": 800})
    views = {
        "run=pair/on&step=3": page.locator(".group .prompt", has_text=HOSTILE),
        "run=pair/on&step=3&rollout=5": page.locator(".message .text", has_text=HOSTILE).last,
        "run=pair/on&find=<script>": page.locator(".result mark", has_text="<script>").first,
        "run=v1&step=2&rollout=0&tab=tokens": page.locator(".mask li").first,
        "runs=v1": page.locator("svg").first,
    }
    for address, shown in views.items():
        page.goto(f"{url}#{address}")
        expect(shown).to_be_visible()
        assert page.locator("body script, img, #injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")


def test_the_server_only_reads_and_only_answers_to_this_machines_names(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        for host, status in {
            "localhost:9": 200,
            "[::1]": 200,
            "example.test": 403,
            "localhost.example.test": 403,
        }.items():
            assert [client.get(path, headers={"Host": host}).status_code for path in ("/", "/api/runs")] == [status] * 2
        assert client.post("/api/runs").status_code == 405
        assert client.get("/static/..%2Fserver.py").status_code == 404
        assert client.get("/api/rollout?run=v1&step=1&rollout=-1").status_code == 400
        assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
