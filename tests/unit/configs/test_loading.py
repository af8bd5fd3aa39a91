import codecs
import re
import tomllib

import pytest
import tomli_w

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.layers import SHIPPED_CONFIGS
from prime_rl.configs.loading import load_config
from prime_rl.configs.sft import FineTuneConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.paired import arm_configs

SAMPLING = "--orchestrator.train.sampling"
PRIME_RL_KEYS = """
max_steps = 20
seq_len = 2048
model.name = "PrimeIntellect/Qwen3-0.6B-Reverse-Text-SFT"
monitors.wandb = { project = "reverse-text", name = "reverse-text" }
trainer.optim.lr = 3e-6
[orchestrator]
batch_size = 128
group_size = 16
renderer.name = "prime-qwen3"
train.sampling.max_completion_tokens = 128
[[orchestrator.train.source]]
name = "reverse-text"
env.taskset.id = "reverse-text"
env.agent.harness.id = "null"
env.agent.runtime.type = "subprocess"
[ckpt]
[inference]
"""


def load(*arguments):
    compile_spec(config := load_config(RLConfig, [str(word) for word in arguments]))
    return config


def written(path, text):
    path.write_text(text)
    return path


def test_the_keys_of_prime_rls_own_run_validate(tmp_path):
    config = load("@", written(tmp_path / "rl.toml", PRIME_RL_KEYS))
    assert (config.trainer.optim.lr, config.orchestrator.group_size, config.run.name) == (3e-6, 16, "rl")
    assert config.ckpt is not None


@pytest.mark.parametrize("path", sorted(SHIPPED_CONFIGS.rglob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_resolves_by_name_and_survives_being_saved(path, tmp_path):
    model = SFTConfig if path.stem.endswith("_sft") else RLConfig
    config = load_config(model, ["@", f"{path.parent.name}/{path.stem}"])
    assert load_config(model, ["@", str(written(tmp_path / "x.toml", tomli_w.dumps(config.as_data())))]) == config


def test_qwen3s_warm_start_is_its_sft_config():
    warm_start, sft = (
        compile_spec(load("@", "reverse_text/qwen3")).warm_start,
        load_config(SFTConfig, ["@", "reverse_text/qwen3_sft"]),
    )
    keys = {*FineTuneConfig.model_fields, "seed", "seq_len"}
    assert sft.model_dump(include=keys) == warm_start.model_dump(include=keys)


def test_a_warm_start_renders_as_the_orchestrator_does_unless_it_sets_its_own():
    for flags, name in (([], "qwen3"), (["--warm-start.renderer.name", "default"], "default")):
        config = RLConfig(**load("@", "reverse_text/qwen3", *flags).as_data())
        assert compile_spec(config).warm_start.renderer.name == name


@pytest.mark.parametrize("off", ["--no-ckpt", "@ off.toml"])
def test_checkpoints_are_on_by_default_and_stay_off_in_a_saved_config_and_in_arms(off, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "off.toml", "ckpt = false")
    assert RLConfig().ckpt.interval_s == 600
    config = load("@", "paired/replay_tiny", *off.split(), "--paired.arms.replay.ckpt.interval", 3)
    saved = load("@", written(tmp_path / "resolved.toml", tomli_w.dumps(config.as_data())))
    assert config.ckpt is saved.ckpt is None
    assert [arm.ckpt and arm.ckpt.interval for _, arm in arm_configs(saved, saved.paired, "")] == [
        3,
        None,
        None,
        None,
    ] * 3


def test_an_arm_is_dropped_by_a_flag_or_a_later_file(tmp_path):
    more = written(tmp_path / "more.toml", "[paired.arms]\nno_replay = false\nlow-lr.trainer.optim.lr = 1e-9")
    pair = ["@", "paired/replay_tiny", "@", more, "--no-paired.arms.raw_logprobs"]
    assert list(load(*pair).paired.arms) == ["replay", "no_truncation", "low-lr"]
    assert list(load(*pair, "--no-paired.arms.low-lr").paired.arms) == ["replay", "no_truncation"]
    with pytest.raises(UserError, match=r"no arm 'raw' to drop.*no_truncation"):
        load(*pair, "--no-paired.arms.raw")


@pytest.mark.parametrize("command", ["inference", "trainer"])
@pytest.mark.parametrize(
    "flags",
    [
        "--seq-len 128 --orchestrator.train.sampling.max-completion-tokens 128",
        f"--inference.logprobs raw {SAMPLING}.top-p 0.9",
    ],
)
def test_the_orchestrators_rules_do_not_stop_a_command_that_runs_none(command, flags):
    assert compile_spec(load_config(RLConfig, flags.split()), command).orchestrator is None
    with pytest.raises(UserError, match="orchestrator"):
        load(*flags.split())


def test_later_files_win_and_flags_win_wherever_they_stand(tmp_path):
    base = written(tmp_path / "base.toml", "max_steps = 1\nseed = 1\nseq_len = 500\ntrainer.optim.lr = 0.5")
    overlay = written(tmp_path / "overlay.toml", "max_steps = 2\nseed = 2\ntrainer.optim.max_norm = 3")
    config = load("--seed", 3, "@", base, f"@{overlay}")
    assert (config.seq_len, config.max_steps, config.seed) == (500, 2, 3)
    assert (config.trainer.optim.lr, config.trainer.optim.max_norm) == (0.5, 3)


def test_flags_of_every_kind():
    config = load(
        *("@", "reverse_text/tiny", "--no-orchestrator.train.sampling.replay", "--no-ckpt", "--resume.step", 4),
        *(f"{SAMPLING}.top-k", -1, f"{SAMPLING}.top-p=.5", "--run.name", "007", "--resume"),
        *("--inference.vllm.max-num-seqs", 8, "--orchestrator.train.source.0.ratio", 2),
        *("--orchestrator.client.base-url", "http://127.0.0.1:1,http://127.0.0.1:2"),
    )
    sampling, source = config.orchestrator.train.sampling, config.orchestrator.train.source[0]
    assert (sampling.replays, sampling.top_k_bound, sampling.top_p) == (False, -1, 0.5)
    assert (config.ckpt, config.resume.step, config.run.name) == (None, 4, "007")
    assert config.inference.vllm == {"max_num_seqs": 8}
    assert (source.name, source.ratio, len(config.orchestrator.client.base_url)) == ("reverse-text", 2, 2)


def test_the_environment_has_no_say(monkeypatch):
    monkeypatch.setenv("seed", "7")
    monkeypatch.setenv("SEED", "7")
    assert RLConfig().seed == 0


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = '\n\nmax_steps = 7\n\n[monitors.wandb]\nproject = "café 逆 🙂"\n'
    path = tmp_path / "my config é.toml"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    config = load("@", path)
    assert (config.max_steps, config.monitors.wandb.project) == (7, "café 逆 🙂")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed = 1\n[trainer.optim]\n\nlrr = 1",
            "line 4: trainer.optim.lrr: unknown key. The nearest valid one is `lr`",
        ),
        (
            "[orchestrator]\ntop_p = 0.9",
            "line 2: orchestrator.top_p: unknown key. The nearest valid one is `orchestrator.train.sampling.top_p`",
        ),
        (
            "[orchestrator.train.sampling]\ntop_p = 1.5",
            "line 2: orchestrator.train.sampling.top_p: this should be less",
        ),
        ("max_steps = true", "line 1: max_steps: expected a number"),
        ("trainer.optim.lr = nan", "trainer.optim.lr"),
        ("[orchestrator]\nenable_router_replay = true", "nearest valid one is `trainer.enable_router_replay`"),
        ("[trainer.model]\nep = 8", "prime-rl key for expert parallelism"),
        ("[model.lora]\nrank = 8", "The nearest valid one is `trainer.model.lora`"),
        ("[trainer.model.lora]\ndropout = 0.1", "trainer.model.lora: dropout must be 0 in RL"),
        ("[trainer.model.lora]\nmodules_to_save = ['lm_head']", "modules_to_save: lm_head can't be trained whole"),
        ("[trainer.model.lora]\ntarget_modules = ['*_proj']", "'*_proj' is neither a name nor a regular expression"),
        ("[[orchestrator.train.source]]\nname = 'a'", "orchestrator.train.source.0: needs a table"),
        ("seed = 1\nmax_steps = = 2", "line 2"),
        ("run.name = '../elsewhere'", "run.name"),
        ("extends = 'bad.toml'", "extends itself"),
    ],
)
def test_a_mistake_gets_its_file_and_place(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        load("@", written(tmp_path / "bad.toml", text))
    assert "bad.toml" in str(caught.value)


def test_a_legacy_code_page_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.toml").write_bytes(codecs.encode("seed = 1\n# café", "cp1252"))
    with pytest.raises(UserError, match=r"line 2.*UTF-8"):
        load("@", tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--resume --clean", "contradict"),
        ("--seq-len 40", "no room for a prompt"),
        ("--orchestrator.train.source.0.sampling.max-completion-tokens 128", "source.0.sampling.max_completion_tokens"),
        ("--inference.logprobs raw", "replay = false"),
        (f"--inference.mask-path stock {SAMPLING}.top-k -1", "needs a bound"),
        ("--inference.mask-path stock --orchestrator.eval.sampling.temperature 0", "greedy"),
        (f"{SAMPLING}.top-p 1 {SAMPLING}.replay", "needs top_p"),
        ("--orchestrator.batch-size 30", "multiple of group_size"),
        (f"{SAMPLING}.temperature 0.001", "greater than or equal to 0.01"),
        (f"{SAMPLING}.temperature 2.5", "less than or equal to 2"),
        ("--orchestrator.eval.sampling.temperature 3", "less than or equal to 2"),
        ("--orchestrator.train.source.0.env.taskset.prompts.eval-fraction 0.1", "train on eval prompts"),
        ("--warm-start.data.prompts.eval-fraction 0", "train on eval prompts"),
        ("--deployment.remote orchestrator", "inference.host"),
        ("--deployment.num-servers 0", "base_url"),
        ("--weight-broadcast.type nccl --deployment.num-servers 2", "exactly one server"),
        ("--deployment.num-infer-gpus 3 --deployment.tensor-parallel 2", "multiple of"),
        ("--orchestrator.train.source.3.name x", "no item 3"),
        ("--max-steps", "needs a value"),
        ("--seed 1 extra.toml", "@ extra.toml"),
        ("@ missing.toml", "reverse_text/tiny"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load("@", "reverse_text/tiny", *arguments.split())


def test_every_reverse_text_config_replays_top_p():
    for name in ("tiny", "smollm2", "qwen3"):
        config = load("@", f"reverse_text/{name}")
        sampling = config.orchestrator.train.sampling
        assert (sampling.top_p, sampling.top_k_bound, sampling.replays) == (0.95, 512, True)
        assert tomllib.loads(tomli_w.dumps(config.as_data()))["run"]["name"] == name
