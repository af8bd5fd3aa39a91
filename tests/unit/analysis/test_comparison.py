import json
import subprocess
import sys

import pytest
import tomli_w

from prime_rl.analysis.arms import group_arms
from prime_rl.analysis.compare.comparison import compare
from prime_rl.analysis.compare.table import markdown, sections
from prime_rl.analysis.runs import find_runs
from prime_rl.entrypoints.compare import main
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD
from tests.stored_runs import sampling, store_run


def compared(*paths):
    return compare(group_arms(find_runs(paths)))


def rewards(*values):
    return [{REWARD: value} for value in values]


def notes(comparison):
    return "\n".join(comparison.notes)


def test_figures_come_from_the_right_steps_with_the_right_weights(tmp_path):
    def step(reward, time, call, requests, request_time, tokens, decode):
        return {
            REWARD: reward,
            "time/step": time,
            "time/wait_for_batch": time - 1,
            "time/collect": 4,
            "time/model_call": call,
            "inference/requests": requests,
            "inference/request_time": request_time,
            "inference/agg/request_generation_tokens": tokens,
            "inference/decode_time_per_token": decode,
        }

    rows = [
        step(0.1, 31, 9.0, 30, 1.0, 1, 0.01) | {"eval/initial/reward/mean": 0.15},
        step(0.3, 5, 0.2, 10, 2.0, 1, 0.01) | {"eval/reward/mean": 0.4},
        step(0.5, 6, 0.3, 10, 2.0, 1, 0.01) | {"eval/reward/mean": 0.6},
        step(0.7, 7, 0.7, 10, 2.0, 5, 0.03),
    ]
    (arm,) = compared(store_run(tmp_path / "a", rows, histogram={1: 5, 8: 2})).arms
    assert {key: figure.mean for key, figure in arm.figures.items()} == pytest.approx(
        {
            "first_reward": 0.1,
            "reward": 0.5,
            "initial_eval_reward": 0.15,
            "eval_reward": 0.6,
            "loop_time_s": (4 + 1) + 5 + 6 + 7,
            "request_time_s": 1.5,
            "decode_time_per_token_s": 0.02,
            "model_call_s": 0.4,
        }
    )
    assert arm.mask_histogram == {1: 20, 8: 8}


def test_a_difference_is_marked_only_when_it_is_within_the_spread_over_seeds(tmp_path):
    for arm, values in {"a": (0.5, 0.6, 0.7), "near": (0.65, 0.75, 0.85), "far": (0.8, 0.9, 1), "once": (0.6,)}.items():
        for seed, value in enumerate(values):
            store_run(tmp_path / f"{arm}{seed}", rewards(value), arm=arm, seed=seed)
    comparison = compared(tmp_path)
    figures = {arm.name: arm.figures["reward"] for arm in comparison.arms}
    assert (figures["near"].mean, figures["near"].spread, figures["near"].difference) == pytest.approx(
        (0.75, 0.1, 0.15)
    )
    assert [figures[name].within_spread for name in ("near", "far", "once")] == [True, False, None]
    cells = [str(cell) for cell in sections(comparison)["Learning"]["Reward, last 3 steps"]]
    assert cells == ["0.600 ± 0.100", "0.900 ± 0.100", "0.750 ± 0.100 ≈", "0.600"]
    assert "only one run of once" in notes(comparison)


def test_runs_outside_a_pair_are_grouped_by_their_settings(tmp_path):
    first = store_run(tmp_path / "first", rewards(1), seed=1)
    again = store_run(tmp_path / "again", rewards(1), seed=2, run={"name": "b"}, monitors={"wandb": {"name": "b"}})
    other = store_run(tmp_path / "other", rewards(1), seed=1, trainer={"optim": {"lr": 0.5}}, ckpt={"interval": 5})
    comparison = compared(first, other, again, first)
    assert [(arm.name, [run.seed for run in arm.runs], arm.settings) for arm in comparison.arms] == [
        ("first and 1 more", [1, 2], {"ckpt.interval": None, "trainer.optim.lr": 1e-6}),
        ("other", [1], {"ckpt.interval": 5, "trainer.optim.lr": 0.5}),
    ]


def test_a_flood_of_differing_settings_is_cut_in_the_table_and_whole_in_the_data(tmp_path):
    store_run(tmp_path / "a", rewards(1), inference={"vllm": {f"key{n}": 0 for n in range(20)}})
    store_run(tmp_path / "b", rewards(1), inference={"vllm": {f"key{n}": 1 for n in range(20)}})
    (store_run(tmp_path / "dry-run", []) / "metrics.jsonl").unlink()
    comparison = compared(tmp_path)
    assert [len(arm.settings) for arm in comparison.arms] == [20, 20]
    assert list(sections(comparison)["Settings that differ"])[16:] == ["and 4 more, in comparison.json"]


def test_a_time_has_a_multiple_only_outside_a_known_spread(tmp_path):
    for arm, times in {"a": (1.9, 2.1), "near": (2, 2.2), "far": (3.9, 4.1), "once": (3.18,)}.items():
        for seed, time in enumerate(times):
            store_run(tmp_path / f"{arm}{seed}", [{"time/step": time}], arm=arm, seed=seed)

    def remarks(*runs):
        return [cell.remark for cell in sections(compared(*(tmp_path / run for run in runs)))["Time"]["Whole loop"]]

    assert remarks("a0", "a1", "near0", "near1", "far0", "far1", "once0") == ["", "≈", "(2.00x)", ""]
    assert remarks("once0", "far0", "far1") == ["", ""]


def test_arms_keep_their_pairs_order_and_two_pairs_do_not_mix(tmp_path):
    for name in ("mild", "harsh"):
        pair = RunFolder(store_run(tmp_path / name, []))
        pair.metrics.unlink()
        pair.config.write_text(tomli_w.dumps({"paired": {"arms": {"on": {}, "off": {}}}}))
        for arm in ("on", "off", None):
            store_run(pair.path / (arm or "warm-up"), rewards(1), arm=arm)
    assert [arm.name for arm in compared(tmp_path / "mild").arms] == ["on", "off"]
    assert [arm.name for arm in compared(tmp_path).arms] == ["harsh/on", "harsh/off", "mild/on", "mild/off"]


@pytest.mark.parametrize(
    ("one", "other", "remarked"),
    [
        ({}, sampling(replay=False), True),
        ({}, sampling(top_p=0.7), True),
        ({}, {"inference": {"mask_path": "bitset"}}, False),
        (sampling(top_p=1), sampling(replay=False), False),
    ],
)
def test_entropies_over_different_supports_are_remarked_on(tmp_path, one, other, remarked):
    store_run(tmp_path / "a", rewards(1), overrides=one)
    store_run(tmp_path / "b", rewards(1), overrides=other)
    assert ("different supports" in notes(compared(tmp_path))) == remarked


def test_unfinished_runs_are_named_and_do_not_pass_for_spread(tmp_path):
    store_run(tmp_path / "a0", rewards(0.9, 0.9, 0.9), arm="a")
    cut = store_run(tmp_path / "a1", rewards(0.1), arm="a", seed=1, max_steps=3)
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "tra')
    store_run(tmp_path / "b", rewards(0.2, 0.4), arm="b", max_steps=3)
    store_run(tmp_path / "c", [], arm="c", max_steps=3)
    comparison = compared(tmp_path)
    assert comparison.arms[0].figures["reward"].values == pytest.approx([0.9])
    assert [str(cell) for cell in sections(comparison)["Runs"]["Steps"]] == ["3", "2 of 3", "0 of 3"]
    for note in ("a1 is unfinished: 1 of 3 steps. It is left out", "c has no steps", "different numbers of steps"):
        assert note in notes(comparison)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", '{"step": 1}\n[1]\n{"step": 3}\n', "metrics.jsonl, line 2"),
        ("configs/resolved.toml", "seed =", "resolved.toml is damaged"),
        ("run.json", '{"format_version": 99}', "newer prime_rl"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, content, message):
    (store_run(tmp_path, rewards(1)) / file).write_text(content)
    with pytest.raises(UserError, match=message):
        compared(tmp_path)


def test_names_and_settings_stay_text_in_markdown_and_secrets_stay_out(tmp_path):
    store_run(tmp_path / "a|<b>", rewards(1), inference={"vllm": {"quantization": "x|\n*y*", "db_password": "hush"}})
    store_run(tmp_path / "top_p", rewards(1))
    text = markdown(compared(tmp_path))
    assert text.startswith(r"|  | a\|\<b\> | top_p |")
    assert r"| inference.vllm.quantization | x\|\\n\*y\* | unset |" in text
    assert "hush" not in text


def test_the_command_prints_each_form_and_writes_both_files(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["compare", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    store_run(tmp_path / "runs" / "[red]a", rewards(0.25))
    store_run(tmp_path / "runs" / "b", rewards(0.75), overrides=sampling(replay=False))
    lines = [line.split() for line in command("runs").splitlines()]
    assert ["[red]a", "b"] in lines and ["orchestrator.train.sampling.replay", "true", "false"] in lines
    assert "| Reward, step 1 | 0.250 | 0.750 |" in command("runs", "--markdown", "--output-dir", "elsewhere")
    data = json.loads(command("runs/b", "runs/[red]a", "--json"))
    assert data["arms"][1]["figures"]["reward"]["difference"] == -0.5
    assert data == json.loads((tmp_path / "outputs/comparison/comparison.json").read_text())
    assert {path.parent.name for path in tmp_path.rglob("report.html")} == {"runs", "elsewhere", "comparison"}
    assert not list(tmp_path.rglob("wandb"))
    for path, message in {"nowhere": "does not exist", "elsewhere": "holds no runs"}.items():
        with pytest.raises(SystemExit, match=message):
            command(path)


def test_help_imports_nothing_slow():
    code = "from prime_rl.entrypoints.compare import main; main()"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--markdown" in done.stdout
    assert not [name for name in ("pydantic", "matplotlib", "wandb", "torch", "numpy") if name in done.stderr]
