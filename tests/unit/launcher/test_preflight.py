"""Dry runs, and the checks that come before a real run deletes anything."""

import shutil
from pathlib import Path

import pytest

from prime_rl.configs.commands import EvalsConfig, RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import RandomModelConfig
from prime_rl.entrypoints import evals
from prime_rl.entrypoints.checks import run_checks
from prime_rl.errors import UserError
from prime_rl.launcher import preflight
from prime_rl.launcher.commands import run_training
from prime_rl.launcher.evals import run_evals
from prime_rl.launcher.folder import load_spec
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import prompts_of_run, record_for_model
from prime_rl.tiny_model import save_random_model

STORED = Path(__file__).parents[2] / "stored"
TABLE = "--orchestrator.train.source.0"


@pytest.fixture(autouse=True)
def task(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    write_sums("sums.csv", range(100))
    Path("reward.py").write_text("def correct(completions, answer): return [1.0] * len(completions)")
    source = '{ data.path = "sums.csv", rewards = ["reward.py:correct"] }'
    Path("run.toml").write_text(f'seq_len = 64\nmodel.name = "{tiny_model}"\norchestrator.train.source = [{source}]')


@pytest.fixture
def in_process(monkeypatch):
    """The real checks, without the seconds that their process takes to start."""

    def run(spec, folder, names, downloads):
        run_checks(load_spec(folder), folder, *names)

    monkeypatch.setattr(preflight, "_run_checks", run)


def write_sums(name, numbers, long=0):
    rows = [f"{n} + 1?{'?' * 64 * (index < long)},{n + 1}\n" for index, n in enumerate(numbers)]
    Path(name).write_text("".join(["prompt,answer\n", *rows]))


def load(flags):
    return load_config(RLConfig, f"@ run.toml {flags}".split())


@pytest.mark.parametrize(
    "flags",
    [
        f"{TABLE}.rewards reward.py:corect",
        f"{TABLE}.rewards reward.py:corect --paired.grid.trainer.optim.lr 1,2",
        "--orchestrator.algo.type custom --orchestrator.algo.import-path reward.py:corect",
        "--warm-start.data.path sums.csv --warm-start.data.completion-column corect",
        f"{TABLE}.data.prompt-column corect",
        "--trainer.model.lora.target-modules corect",
    ],
)
@pytest.mark.parametrize("action", ["--clean", "--dry-run"])
def test_a_mistake_is_found_by_a_dry_run_and_before_anything_is_deleted(in_process, flags, action):
    old = shutil.copytree(STORED / "v2", "outputs/run")
    before = {path: path.read_bytes() for path in Path(old).rglob("*") if path.is_file()}
    config = load(f"{flags} {action}")
    with pytest.raises(UserError, match="corect"):
        run_training(config)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_dry_run_downloads_nothing_and_says_what_it_could_not_check(capsys):
    Path("run.toml").write_text(Path("run.toml").read_text().replace('path = "sums.csv"', 'dataset = "nobody/rows"'))
    flags = "--dry-run --model.name nobody/model"
    with pytest.raises(UserError, match="has no function `corect`"):
        run_training(load(f"{flags} {TABLE}.rewards reward.py:corect"))
    with pytest.raises(UserError, match="no built-in reward `last_numbr`"):
        run_training(load(f"{flags} {TABLE}.rewards last_numbr"))
    Path("test.csv").write_text("prompt,answer\nWho?,Ada")
    beside = "--orchestrator.eval.source.0"
    with pytest.raises(UserError, match=r"test\.csv, line 2"):
        run_training(load(f"{flags} {beside}.data.path test.csv {beside}.rewards last_number"))
    run_training(load(f"{flags} --deployment.num-train-gpus 99"))
    said = capsys.readouterr().out
    assert said.count("Not checked, since that takes a download") == 2 and "The config is valid" in said
    assert all(text in said for text in ("nobody/model", "nobody/rows", "On this machine, the run would not start"))


def test_prompts_that_leave_no_room_are_counted_and_a_large_share_is_refused(in_process, capsys):
    write_sums("sums.csv", range(100), long=90)
    with pytest.raises(UserError, match=r"^90 of 100 prompts of sums leave no room .* = 64\. The longest \(sums.csv"):
        run_training(load(f"--dry-run {TABLE}.data.eval-fraction 0"))
    write_sums("sums.csv", range(100), long=7)
    run_training(load(f"--dry-run {TABLE}.data.eval-fraction 0"))
    assert "7 of 100 prompts of sums leave no room" in capsys.readouterr().out


def test_rows_that_sft_has_trained_on_are_not_scored_as_held_out(in_process, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("prime_rl.launcher.launch._watch", lambda *_: None)

    def fine_tuned(name, flags):
        words = f"--model.name {tiny_model} --seq-len 64 --data.completion-column answer --run.name {name} {flags}"
        run_training(load_config(SFTConfig, words.split()))
        record_for_model(Path(shutil.copytree(tiny_model, name)), prompts_of_run(RunFolder(Path("outputs", name)), 0))
        return f"--model.name ./{name} --orchestrator.eval --dry-run"

    everything = fine_tuned("all", "--data.path sums.csv")
    with pytest.raises(UserError, match=r"trained on all \d+ eval prompts of sums"):
        run_training(load(everything))
    with pytest.raises(UserError, match=r"trained on all \d+ eval prompts of sums"):
        run_evals(evals.load(EvalsConfig, f"@ run.toml {everything}".split()))
    run_training(load(f"{everything} --orchestrator.eval.include-trained"))
    run_training(load(fine_tuned("careful", "--data.path sums.csv --data.held-out-by.0.path sums.csv")))
    assert "has been trained on" not in capsys.readouterr().out
    write_sums("test.csv", range(98, 103))
    run_training(load(f"{everything} --orchestrator.eval.source.0.data.path test.csv"))
    assert "trained on 2 of the 5 eval prompts of test, so they are left out" in capsys.readouterr().out


def test_the_rows_of_a_run_that_recorded_no_prompts_count_as_trained(in_process, capsys):
    old = RunFolder(Path(shutil.copytree(STORED / "v1", "old")))
    shutil.copy("run.toml", old.config)
    run_evals(evals.load(EvalsConfig, ["old", "--dry-run"]))
    assert "has been trained on" not in capsys.readouterr().out
    write_sums("test.csv", [*range(60), 100])
    run_evals(evals.load(EvalsConfig, ["old", "--dry-run", "--orchestrator.eval.source.0.data.path", "test.csv"]))
    assert " of the 61 eval prompts of test, so they are left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "replays", "said"),
    [
        ("", True, ""),
        ("--trainer.model.compile", True, "uncompiled"),
        ("--trainer.enable-router-replay false", False, ""),
        (
            "--inference.vllm.enable-prefix-caching false",
            False,
            "`inference.vllm.enable_prefix_caching` rules that out",
        ),
    ],
)
def test_the_routes_of_a_mixture_of_experts_are_replayed_wherever_they_can_be(
    in_process, monkeypatch, capsys, flags, replays, said
):
    save_random_model(RandomModelConfig(num_experts=4, num_layers=1), Path("moe"))
    monkeypatch.setattr("prime_rl.launcher.launch._watch", lambda *_: None)
    run_training(config := load(f"--model.name ./moe {flags}"))
    settled = load_spec(RunFolder(config.run_dir))
    assert bool(settled.trainer.enable_router_replay) == settled.inference.routed_experts == replays
    printed = capsys.readouterr().out
    assert said in printed and ("Warning" in printed) == ("rules" in said) and not settled.trainer.model.compile


@pytest.mark.slow
@pytest.mark.preloaded
def test_an_option_that_vllm_lacks_is_found_before_anything_is_deleted():
    old = shutil.copytree(STORED / "v2", "outputs/run")
    with pytest.raises(UserError, match="max_num_sqs is not an argument of vLLM"):
        run_training(load("--clean --inference.vllm.max-num-sqs 3"))
    assert Path(old, "weights").exists()


MISTAKES = """
def blind(prompt): pass
def greedy(client, solution): pass
def by_level(group): return [int(each.task["level"]) for each in group]
def ragged(group): return [[1, 2, 3] for _ in group]
def of_episodes(group): return [float(each.extra["depth"]) for each in group]
class Eager:
    def __init__(self, tasks): self.tasks = tasks
    def choose(self, rng): return len(self.tasks)
    def update(self, index, rewards): pass
class Forgetful:
    def __init__(self, tasks): pass
    def choose(self, rng): return 0
    def update(self, index, rewards): self.total += 1
class Terse(Forgetful):
    def __init__(self, tasks): pass
    def update(self, index): pass
def misspelt(client, prompt):
    return max(len(promt) for _ in range(2))
"""
ADVANTAGE = "--orchestrator.algo.type custom --orchestrator.algo.import-path own.py:"
CURRICULUM = f"{TABLE}.curriculum.sampler.type custom {TABLE}.curriculum.sampler.import-path own.py:"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TABLE}.agent own.py:blind", "line 2: the agent .* must take `client`"),
        (f"{TABLE}.agent own.py:greedy", "line 3: the agent .*solution.*the table has prompt, answer"),
        (f"{ADVANTAGE}by_level", "line 4: the custom advantage .* KeyError: 'level'"),
        (f"{ADVANTAGE}ragged", "line 5: .* one for each turn or token, for an outcome with 1 turns and 10 sampled"),
        (f"{CURRICULUM}Eager", "line 8: the curriculum .* a task's index, from 0 to"),
        (f"{CURRICULUM}Forgetful", "line 14: the curriculum .* AttributeError"),
        (f"{CURRICULUM}Terse", r"line 17: the curriculum .* update\(index, rewards\): too many"),
        (f"{TABLE}.agent own.py:misspelt", "line 19: the agent .* uses `promt`, which is not defined"),
        ("--orchestrator.algo.type opsd", "sums.csv, line .* has no `demonstration`.*prompt, answer"),
    ],
)
def test_a_mistake_in_an_agent_an_advantage_or_a_curriculum_is_found_before_any_server(in_process, flags, message):
    Path("own.py").write_text(MISTAKES)
    with pytest.raises(UserError, match=message):
        run_training(load(flags))


def test_an_advantage_that_reads_what_only_an_episode_has_passes_its_trial(in_process, capsys):
    Path("own.py").write_text(MISTAKES)
    run_training(load(f"{ADVANTAGE}of_episodes --dry-run"))
    assert "The config is valid" in capsys.readouterr().out
