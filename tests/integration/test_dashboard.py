"""`dashboard` as a real process, and its page in a real browser."""

import shutil

import httpx
import pytest
from playwright.sync_api import expect

from prime_rl.analysis.compare.publish import publish
from prime_rl.analysis.measures import CURVES
from prime_rl.configs.shared import WandbConfig
from prime_rl.files.records import write_record
from prime_rl.rollouts.transcripts import write_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import EVAL_REWARD, REWARD, append_metrics
from prime_rl.run.reports import Sample, SampleToken
from prime_rl.run.run import RunInfo
from tests.dashboard_runs import DAMAGES, HOSTILE, STORED, store_readable_run, transcript
from tests.integration.dashboards import search, serving, watched_page
from tests.stored_runs import store_pair, store_run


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
    with serving(outputs) as url:
        yield url
    assert files() == before


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


def click_point(page, metric, line, point):
    dot = page.locator(f"[data-metric='{metric}'] g[style]").nth(line).locator("circle").nth(point)
    dot.click(force=True)  # the cursor's own dot comes to lie over it


def colors(page):
    """Of each run's reward curve, by the run's name."""
    chart = page.locator(f"[data-metric='{REWARD}']")
    expect(chart.locator("g[style]")).to_have_count(page.locator(".runs input:checked").count())
    chart.locator(".plot").press("Home")
    expect(chart.locator(".run").first).to_be_visible()
    pairs = chart.locator(".run").evaluate_all(
        "all => all.map(e => [e.textContent, getComputedStyle(e, ':before').color])"
    )
    return dict(pairs)


def test_clicks_lead_from_a_curve_to_a_tokens_mask_and_links_and_back_lead_there_too(page, url):
    page.goto(f"{url}#runs=pair/on&runs=pair/lr%3D1,p%3D2%26%23")
    expect(page.locator(f"[data-metric='{REWARD}'] path")).to_have_count(2)
    click_point(page, REWARD, 0, 2)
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
    expect(page.locator(".stat", has_text="mean reward")).to_have_text(["0mean reward", "1mean reward, greedy"])
    page.get_by_label("Source").select_option("sums (greedy)")
    expect(page.locator(".chip")).to_have_text(["1"])


def test_a_search_finds_a_dropped_rollout_in_a_step_and_across_the_run(page, url):
    page.goto(f"{url}#run=pair/on&step=3")
    search(page, "NO DIGITS")
    expect(page.locator(".group mark")).to_have_text(["no digits"])
    page.get_by_text("Search the run").click()
    expect(page.locator(".result b")).to_have_text(["Step 3", "Step 2"])
    expect(page.locator("main")).to_contain_text("Searched 4 of 5 steps and evals, and 1 only in part")
    expect(page.locator(".result .flag")).to_have_text(["dropped"] * 2)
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
    append_metrics(folder.metrics, {"step": 2, REWARD: 0.2})
    page.clock.fast_forward(2000)
    expect(page.locator("g[style] circle")).to_have_count(2)
    page.locator(".runs li", has_text="Step 2 of 5").get_by_text("Latest step").click()
    expect(page.locator("h1")).to_have_text("Step 1")
    write_transcripts(folder.transcript(3), [transcript(0, "fresh", 1.0)])
    page.clock.fast_forward(2000)
    expect(page.locator(".group .reply")).to_have_text("fresh")


def test_an_unreadable_run_has_a_notice_and_the_others_go_on(page, tmp_path):
    folders = {name: RunFolder(store_run(tmp_path / name, [{REWARD: 0.1}] * 2, max_steps=6)) for name in "abc"}
    saved = shutil.copytree(folders["b"].path, tmp_path / ".saved")
    page.clock.install()
    with serving(tmp_path) as url:
        page.goto(url)
        for step, (spoil, complaint) in enumerate(DAMAGES.values(), start=3):
            shutil.rmtree(folders["b"].path)
            spoil(RunFolder(shutil.copytree(saved, folders["b"].path)))
            append_metrics(folders["a"].metrics, {"step": step, REWARD: 0.2})
            for update in (lambda: page.clock.fast_forward(2000), page.reload):
                update()
                expect(page.locator("g[style]").first.locator("circle")).to_have_count(step)
                expect(page.locator(".runs li:has(.notice) b")).to_have_text(["b"])
                expect(page.locator(".runs .notice")).to_contain_text([complaint])
                expect(page.get_by_role("alert")).to_be_hidden()


def test_a_finished_run_shows_its_true_step_its_damage_and_why_it_ended_early(page, url, outputs):
    folder = RunFolder(store_run(outputs / "early", [{REWARD: 1}] * 6, max_steps=30))
    write_record(folder.marker, RunInfo(prime_rl_run_id="id", finished_step=6, early_finish="Nothing is left."))
    folder.metrics.write_text(folder.metrics.read_text().replace('{"step":3', "oops"))
    page.goto(f"{url}#runs=early")
    entry = page.locator(".runs li", has_text="Finished early, at step 6 of 30")
    expect(entry.locator(".notice")).to_contain_text(["Nothing is left.", "damaged at line 3"])


def test_overlaid_runs_have_distinct_colours_that_stay_and_a_pairs_are_those_of_its_report(page, tmp_path):
    rows, pair = [{REWARD: 0.5}] * 2, store_pair(tmp_path / "pair", arms={"on": {}, "off": {}})
    names = [store_run(tmp_path / f"run-{number:02}", rows).name for number in range(14)]
    for seed in (0, 1):
        names += [f"pair/{store_run(pair / f'{arm}-{seed}', rows, arm=arm, seed=seed).name}" for arm in ("off", "on")]
    with serving(tmp_path) as url:
        page.goto(f"{url}#{'&'.join(f'runs={name}' for name in sorted(names))}")
        expect(page.locator(".runs li")).to_have_count(18)
        before = colors(page)
        assert len(set(before.values())) == 18
        store_run(tmp_path / "a-new-run", rows)
        page.reload()
        page.get_by_label("a-new-run").check()
        assert (after := colors(page)).items() > before.items() and len(set(after.values())) == 19
    publish([pair], tmp_path / ".report", WandbConfig(mode="disabled"))
    page.route("**/report", lambda route: route.fulfill(path=tmp_path / ".report/report.html"))
    page.goto(f"{url}report")
    dots = page.locator("nav .arm").evaluate_all("all => all.map(e => getComputedStyle(e, ':before').backgroundColor)")
    assert dots == [before["pair/on-0"], before["pair/off-0"]]


def test_a_hit_is_scrolled_to_and_back_from_it_finds_the_search_as_it_was_left(page, url, outputs):
    folder = RunFolder(store_run(outputs / "long", [{}]))
    for step in range(1, 46):
        played = transcript(0, "line\n" * 200 + "the needle", 1.0, prompt="Find the needle in the hay.")
        write_transcripts(folder.transcript(step), [played])
    page.goto(f"{url}#run=long")
    search(page, "hay")
    expect(page.locator(".result .text").first).to_have_text("prompt Find the needle in the hay.")
    search(page, "needle")
    expect(page.locator(".result mark").first).to_have_text("needle")
    page.get_by_text("Search further back").click()
    expect(page.locator(".result")).to_have_count(45)
    hit = page.locator(".result .entry").last
    hit.click()
    expect(page.locator("[data-role=assistant] mark")).to_be_in_viewport()
    page.go_back()
    expect(page.locator(".result")).to_have_count(45)
    expect(hit).to_be_in_viewport()
    expect(hit).to_be_focused()


@pytest.mark.parametrize("width", [1280, 390])
def test_a_metric_is_found_by_its_title_and_its_chart_is_shown_and_read_by_keys(page, url, outputs, width):
    store_run(outputs / "wide", [dict.fromkeys([*CURVES, "optim/lr"], value) for value in (0.25, 0.5, 0.75)])
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(f"{url}#runs=wide")
    page.get_by_label("Filter metrics").fill("gradient NORM")
    expect(page.locator(".metrics label:visible")).to_have_text(["Gradient norm optim/grad_norm"])
    page.get_by_label("Filter metrics").fill("lr")
    page.locator(".metrics input:visible").press("Space")
    added = page.locator("[data-metric='optim/lr']")
    expect(added).to_be_in_viewport(ratio=1)
    added.locator("svg").hover()
    expect(added.locator(".tip")).to_be_in_viewport(ratio=1)
    page.mouse.move(0, 0)
    added.locator(".plot").press("End")
    page.keyboard.press("ArrowLeft")
    expect(added.locator(".tip .entry")).to_have_text("wide0.5")
    expect(added.locator(".tip")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Step 2")


def test_a_character_that_spans_tokens_is_shown_whole_and_each_token_by_its_bytes(page, url, outputs):
    tokens = [SampleToken(text, 1, [text]) for text in ("<0xE6><0xBD>", "<0xAE>", "!")]
    store_run(outputs / "tide", [{}], samples=[Sample("words", "?", "潮!", 1, tokens)])
    page.goto(f"{url}#run=tide&step=1&rollout=0&tab=tokens")
    expect(page.locator(".token")).to_have_text(["…", "潮", "!"])
    expect(page.locator(".panel h1")).to_have_text("<0xE6><0xBD>")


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
