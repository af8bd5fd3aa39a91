"""What a run with a teacher, a reference or score centering is refused for, before any process starts."""

import shutil

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.folder import begin, claim, save_config
from prime_rl.launcher.plan import frozen_bytes
from prime_rl.launcher.preflight import require_inputs
from prime_rl.launcher.resume import changed_settings
from prime_rl.models.local import parameter_count
from prime_rl.models.teacher import check_teacher
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.monitors.console import Display
from prime_rl.monitors.health import Health
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Sample

SOURCE, SAMPLING, ALGO = "--orchestrator.train.source.0", "--orchestrator.train.sampling", "--orchestrator.algo"
CENTERING, REFERENCE = "--trainer.loss.score-centering true", "--trainer.loss.reference-kl 0.1"


def load(flags="", base="distill"):
    return compile_spec(load_config(RLConfig, f"@ reverse_text/{base} {flags}".split()))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (f"{ALGO}.reward-weight 1", "group_size of at least 2"),
        (f"{SOURCE}.algo.type grpo", "group_size of at least 2"),
        (f"{SOURCE}.curriculum.gates.flat.type advantage_range", "no advantages for curriculum.gates"),
        (f"{ALGO}.kl forward {SAMPLING}.replay false", "the source 'reverse-text': algo.kl = .forward. needs masks"),
        (f"{CENTERING} {SAMPLING}.top-p 1", "score_centering needs masks"),
        (f"{CENTERING} {SAMPLING}.mask-logprobs false", "leave orchestrator.train.sampling.mask_logprobs unset"),
        (f"{CENTERING} {SOURCE}.sampling.mask-logprobs false", "source.0.sampling.mask_logprobs unset"),
        (f"{CENTERING} --inference.mask-path bitset", 'need inference.mask_path = "sparse"'),
    ],
)
def test_settings_that_cannot_work_together_are_refused(flags, complaint):
    with pytest.raises(UserError, match=complaint):
        load(flags)


def test_a_teacher_must_be_a_model_folder_that_the_run_will_not_replace(tiny_model, tmp_path):
    with claim(config := load(f"--output-dir {tmp_path}")) as folder:
        begin(config, folder)
        own = shutil.copytree(tiny_model, folder.weights)
    pair = load(f"--output-dir {tmp_path} {ALGO}.teacher.name {own} --clean")  # its arms' own folders lie further in
    with pytest.raises(UserError, match=r"needs as `orchestrator\.algo\.teacher\.name`"), claim(pair):
        pass
    require_inputs(load(f"--output-dir {tmp_path} {ALGO}.teacher.name {tiny_model}"))
    for name, complaint in ((tmp_path / "gone", "Check `teacher.name`"), (own, "in this run's own folder")):
        with pytest.raises(UserError, match=complaint):
            require_inputs(load(f"--output-dir {tmp_path} {ALGO}.teacher.name {name} --clean"))


def test_a_teacher_may_have_further_tokens_and_may_not_lack_any(tiny_model, tmp_path):
    larger = shutil.copytree(tiny_model, tmp_path / "larger")
    tokenizer = load_tokenizer(ModelConfig(name=str(tiny_model)))
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(larger)
    check_teacher(str(larger), ModelConfig(name=str(tiny_model)), 128)
    with pytest.raises(UserError, match="'<extra>' for the student, and unused for the teacher"):
        check_teacher(str(tiny_model), ModelConfig(name=str(larger)), 128)


@pytest.mark.parametrize(
    ("flags", "width"),
    [("", 4), (REFERENCE, 8), (f"{REFERENCE} --no-warm-start", 4), (f"{REFERENCE} --model.dtype bfloat16", 4)],
)
def test_each_frozen_model_is_counted_once(tiny_model, flags, width):
    assert frozen_bytes(load(flags), tiny_model, [tiny_model] * 2, on_cpu=True) == width * parameter_count(tiny_model)


def test_a_resume_keeps_its_reference_and_may_switch_centering(tmp_path):
    begin(spec := load(f"{REFERENCE} {CENTERING}"), folder := RunFolder(tmp_path))
    save_config(spec, folder)
    folder.checkpoint(1).mkdir(parents=True)
    for change, key in [
        ("--seed 1", "the starting seed"),
        ("--warm-start.seed 1", "the starting seed"),
        ("--warm-start.max-steps 5", "warm_start.max_steps"),
        ("--no-warm-start", "warm_start"),
    ]:
        with pytest.raises(UserError, match=f"another reference.*: {key} was"):
            changed_settings(load(f"{REFERENCE} {change}"), folder)
        assert changed_settings(load(change), folder)
    assert changed_settings(load(f"{REFERENCE} --seed 1 --warm-start.seed 0"), folder)
    saved = load_config(RLConfig, ["@", str(folder.config), "--trainer.loss.score-centering", "false"])
    assert saved.orchestrator.train.sampling.mask_logprobs is None


def test_a_run_with_no_reward_shows_the_teacher_kl_and_is_not_warned_of_its_rewards(capsys):
    display = Display(9, 0)
    for step in (1, 2):
        display.step({"step": step, "teacher_kl/all/mean": 0.25, "loss/mean": 0.25})
    display.samples([Sample("taught", "a", "b", None)])
    printed = capsys.readouterr().out
    assert printed.count("teacher KL 0.25") == 2 and "reward" not in printed
    row = {"train/reverse-text/rewards/flat/mean": 1, "train/reverse-text/rewards/flat/std": 0}
    for base, warns in (("distill", False), ("tiny", True)):
        assert bool(Health(load("--max-steps 1", base).settings).warnings(row)) == warns
