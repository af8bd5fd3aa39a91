"""A published comparison: its report in a real browser, and its offline W&B run."""

import json
import re

import pytest
from playwright.sync_api import expect

from prime_rl.analysis.compare.publish import publish
from prime_rl.configs.shared import WandbConfig
from prime_rl.configs.tree import merge
from prime_rl.run.metrics import MISMATCH_KL, REWARD
from prime_rl.run.reports import Sample, SampleToken
from tests import wandb_log
from tests.stored_runs import sampling, store_eval, store_run

HOSTILE = """</style></bdi>"'><script>document.title='x'</script><img/src=x><b/id=injected>{{7*7}}&amp;<!--"""
TOKENS = [
    SampleToken("a", 1, ["a"]),
    SampleToken(" cat", 40, [" cat", " dog", "\n"]),
    SampleToken(HOSTILE, 2, [HOSTILE, "\u202e"]),
    *[SampleToken("word", 2, ["word", "other"])] * 60,
]
SHAPES = {
    **dict.fromkeys(("train/truncated_fraction", "train/no_signal_fraction", "replay/singleton_fraction"), 0.5),
    **dict.fromkeys(("train/completion_tokens/mean", "optim/grad_norm", "train/rollouts"), 64),
}
OFF = merge(sampling(replay=False), {"orchestrator": {"batch_size": 64}})
ARMS = ["replay", "<i id=injected>off"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = tmp_path_factory.mktemp("pair")
    runs = []
    for index, arm in enumerate(ARMS):
        for seed in (0, 1):
            rows = [{REWARD: (step + seed - index) / 10, MISMATCH_KL: 1e-3, **SHAPES} for step in (1, 2, 3)]
            replay = {"histogram": {1: 6, 2: 3, 64: 1}, "samples": [Sample(HOSTILE, HOSTILE, "a cat", 0.5, TOKENS)]}
            off = {"overrides": OFF, "samples": [Sample("words", "p", HOSTILE, 0)]}
            extra = {"inference": {"vllm": {HOSTILE: HOSTILE}}, **off} if index else replay
            runs.append(store_run(pair / f"{index}-{seed}", rows, arm=arm, seed=seed, **extra))
            behind = [0.9 - index * (0.5 + seed / 100)] * 4
            store_eval(runs[-1], 3, {("words", ""): behind, ("words", "greedy"): [seed == index] * 4})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_DATA_DIR", str(tmp_path_factory.mktemp("wandb-data")))
        publish(runs, pair, WandbConfig(mode="offline", group="the-pair"))
    return pair


@pytest.fixture
def page(browser, pair):
    # Without the page's own policy, so that the escaping is tested by itself.
    page = browser.new_page(offline=True, bypass_csp=True)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url := (pair / "report.html").as_uri())
    assert fetched == [url]
    yield page
    page.close()


def test_the_report_overlays_the_arms_and_shows_the_table_and_the_histogram(page):
    assert page.locator("nav .arm").all_inner_texts() == ARMS
    colors = page.locator("nav .arm").evaluate_all(
        "all => all.map(e => getComputedStyle(e, ':before').backgroundColor)"
    )
    reward = page.locator("#curves figure", has_text=REWARD)
    strokes = reward.locator("svg path").evaluate_all("all => all.map(path => getComputedStyle(path).stroke)")
    assert len(set(colors)) == 2 and set(colors) <= set(strokes)
    cells = page.locator("tr", has_text="Reward, last 3 steps").locator("td").all_inner_texts()
    assert [cell.strip() for cell in cells] == ["0.250 ± 0.071", "0.150 ± 0.071 ≈"]
    assert {"60%", "30%", "10%", "33-64"} <= set(page.locator("#mask-sizes svg text").all_text_contents())


def test_the_report_gives_the_verdicts_and_draws_each_interval(page):
    assert page.locator(".verdict").all_inner_texts() == ["behind", "can't tell"]
    for kind, spans_zero in {"behind": False, "unclear": True}.items():
        axis, bar = (page.locator(f"tr.{kind} .interval {tag}") for tag in ("div", "i"))
        zero = axis.bounding_box()["x"] + axis.evaluate("e => parseFloat(getComputedStyle(e, ':before').left)")
        box = bar.bounding_box()
        assert box["x"] < zero and (box["x"] + box["width"] > zero) == spans_zero


@pytest.mark.parametrize("width", [1280, 1020, 768, 390, 320])
def test_each_verdict_lies_within_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    cells = page.locator("#verdicts td").evaluate_all("all => all.map(cell => cell.getBoundingClientRect().right)")
    assert cells and max(cells) <= width


def test_the_top_says_why_an_unfinished_arm_has_no_verdict(page, tmp_path):
    tokens = [SampleToken(text, 1, [text]) for text in ("<0xE6><0xBD>", "<0xAE>")]
    samples = [Sample("words", "?", "潮", 1, tokens)]
    for arm, steps in {"whole": 6, "cut": 2}.items():
        store_run(tmp_path / arm, [{REWARD: 0.5}] * steps, arm=arm, max_steps=6, samples=samples)
    publish([tmp_path / "whole", tmp_path / "cut"], tmp_path, WandbConfig(mode="disabled"))
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#no-verdict")).to_contain_text(re.compile("no verdict on cut.*unfinished"))
    expect(page.locator("#no-verdict")).to_be_in_viewport(ratio=1)
    expect(page.locator(".token > bdi")).to_have_text(["…", "潮"] * 2)


def test_there_is_a_curve_for_each_sampling_and_one_arm_can_be_picked_out_or_hidden(page):
    evals = ["eval/reward/mean", "eval/greedy/reward/mean"]
    metrics = page.locator("#curves code").all_inner_texts()
    assert metrics[1:5] == evals * 2 and SHAPES.keys() - set(metrics) == {"train/rollouts"}
    assert page.locator("#curves figure", has=page.locator("text:text-is('rollouts')")).count() == 2
    lines = page.locator("#curves figure").first.locator(".line")

    def styles(name):
        return lines.evaluate_all(f"all => all.map(line => getComputedStyle(line).{name})")

    page.locator("nav .arm").last.hover()
    assert sorted(styles("opacity")) == ["0.12", "1"] and lines.and_(page.locator(".of-1")).count() == 1
    page.locator("nav .arm").last.click()
    assert lines.and_(page.locator(".of-0")).is_visible() and not lines.and_(page.locator(".of-1")).is_visible()


@pytest.mark.parametrize("width", [1280, 390])
def test_a_token_shows_its_mask_size_and_on_hover_its_candidates(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.locator(".token .size").all_inner_texts() == [str(token.mask_size) for token in TOKENS]
    assert page.locator(".candidates:visible").count() == 0
    token = page.locator(".token").nth(1)
    token.hover()
    shown = page.locator(".candidates:visible")
    assert shown.locator("bdi").all_inner_texts() == ["·cat", "·dog", "↵"]
    assert "and 37 more" in shown.inner_text()
    box, under = shown.bounding_box(), token.bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= width
    assert 0 <= box["y"] - (under["y"] + under["height"]) < 12
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_model_text_stays_text(page, pair):
    assert page.locator("script, img, #injected").count() == 0
    assert page.title() == pair.name
    assert page.locator(".prompt").first.inner_text() == page.locator(".answer").last.inner_text() == HOSTILE
    page.locator(".token").nth(2).hover()
    assert page.locator(".candidates:visible bdi").all_inner_texts() == [HOSTILE, r"\u202e"]


def test_wandb_gets_the_table_the_histogram_the_samples_and_the_report(pair):
    (row,) = wandb_log.history(pair)

    def logged(name):
        return (wandb_log.log_file(pair).parent / "files" / row[f"comparison/{name}.path"]).read_text()

    table, bins, samples = (json.loads(logged(name)) for name in ("table", "mask_sizes_table", "samples"))
    differences = json.loads(logged("differences"))
    first = dict(zip(differences["columns"], differences["data"][0], strict=True))
    assert (first["arm"], first["verdict"], first["over"]) == (ARMS[1], "behind", "2 seeds and 4 prompts")
    assert first["low_95"] < first["difference"] == pytest.approx(-0.505)
    assert table["columns"][1:] == ARMS
    assert ["Reward, last 3 steps", "0.250 ± 0.071", "0.150 ± 0.071 ≈"] in table["data"]
    assert {size: share for *_, size, share in bins["data"] if share} == {1: 0.6, 2: 0.3, 64: 0.1}
    assert [(arm, answer) for arm, _, _, _, answer, *_ in samples["data"]] == [(ARMS[0], "a cat"), (ARMS[1], HOSTILE)]
    assert logged("report") == (pair / "report.html").read_text()
    assert wandb_log.run_record(pair).run_group == "the-pair"
