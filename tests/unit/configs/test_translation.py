"""Configs in the style of prime-rl's."""

import re
import subprocess
from pathlib import Path

import pytest
import tomli_w

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.layers import SHIPPED_CONFIGS
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.configs.translation import DEFAULTS, RULES, NoEffect, Refused, Works
from prime_rl.configs.tree import expand, flatten, type_at
from prime_rl.errors import UserError
from prime_rl.launcher.paired import arm_configs
from prime_rl.launcher.placement import place
from prime_rl.launcher.plan import vllm_options
from prime_rl.launcher.slurm import write_script
from prime_rl.run.folder import RunFolder

ROOT = Path(__file__).parents[3]
SOURCE = """
[[orchestrator.train.source]]
env.taskset.id = "riddles"
env.agent.runtime.type = "subprocess"
"""
TEACHER = 'orchestrator.algo = { type = "opd", teacher = { name = "big", base_url = %s } }'
MULTI_NODE = """
[deployment]
type = "multi_node"
num_train_nodes = 3
num_infer_nodes = 2
num_infer_replicas = 2
gpus_per_node = 4
"""


@pytest.fixture
def load(tmp_path, caplog):
    def load(text, flags="", model=RLConfig):
        caplog.clear()
        (tmp_path / "theirs.toml").write_text(text)
        return load_config(model, ["@", str(tmp_path / "theirs.toml"), *flags.split()])

    return load


def without_effect(caplog):
    (notice,) = (message for message in caplog.messages if "no effect" in message)
    return {key.split()[0] for key in notice.partition(": ")[2].removesuffix(".").split(", ")}


def left_out(caplog):
    return set(re.findall(r"^  (\S+) is", caplog.text, re.MULTILINE))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ('trainer.model.name = "m"\norchestrator.model.name = "m"', 'model.name = "m"'),
        (
            "orchestrator.seq_len = 900\ntrainer.model.seq_len = 1800",
            "seq_len = 900\ntrainer.micro_batch_tokens = 1800",
        ),
        ("[trainer.model.ac]", "trainer.activation_checkpointing = true"),
        (
            'trainer.model = { ac = "None", compile = "None", lora = "None" }',
            "trainer.activation_checkpointing = false",
        ),
        ("trainer.model.optim_cpu_offload = true", "trainer.offload_optimizer = true"),
        ('ckpt = "None"\norchestrator.eval = "None"\nslurm = "None"', "ckpt = false"),
        ("trainer.ckpt.keep_last = 2\nckpt.weights.interval = 3", "ckpt = { keep_last = 2, interval = 3 }"),
        ("ckpt.resume_step = -1", "[resume]"),
        ("ckpt.resume_step = 7", "resume.step = 7"),
        (SOURCE.replace("train.source", "train.env"), SOURCE),
        ("orchestrator.train.group_size = 4", "orchestrator.group_size = 4"),
        ('[[orchestrator.pre_batch_filters]]\ntype = "zero_advantage"\nenforce = true', "orchestrator.refill = true"),
        (TEACHER % '["http://127.0.0.1:1/v1"]', TEACHER % '"http://127.0.0.1:1/v1"'),
        (
            'inference = "None"\norchestrator.model.client.base_url = "http://127.0.0.1:1"',
            'deployment.num_servers = 0\norchestrator.client.base_url = "http://127.0.0.1:1"',
        ),
        (
            "inference = { gpu_memory_utilization = 0.6, parallel.dp = 2, model.max_model_len = 99, vllm.seed = 1 }",
            "inference.vllm = { gpu_memory_utilization = 0.6, data_parallel_size = 2, max_model_len = 99, seed = 1 }",
        ),
        (
            'wandb = { name = "n", offline = true }\nmonitors.wandb.group = "g"',
            'monitors.wandb = { name = "n", mode = "offline", group = "g" }',
        ),
        ('monitors.wandb = "None"', 'monitors.wandb.mode = "disabled"'),
        (
            'seq_len = 500\norchestrator.eval.sampling.max_completion_tokens = "None"',
            "seq_len = 500\norchestrator.eval.sampling.max_completion_tokens = 499",
        ),
        (f'{SOURCE}sampling.max_completion_tokens = "None"', f"{SOURCE}sampling.max_completion_tokens = 2047"),
    ],
)
def test_their_key_means_what_ours_does(load, caplog, theirs, ours):
    expected = load(ours)
    assert load(theirs) == expected
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--wandb", "--monitors.wandb"),
        ("--no-inference.enable-prefix-caching", "--no-inference.vllm.enable-prefix-caching"),
        ("--no-orchestrator.constant-trainer-batch-size", "--no-orchestrator.refill"),
        ("--orchestrator.eval.num-tasks 5", "--orchestrator.eval.num-examples 5"),
        ("--no-trainer.ckpt", "--no-ckpt"),
        ("--no-trainer.ckpt.interval", "--ckpt.interval None"),
    ],
)
def test_their_flag_switches_what_ours_does(load, theirs, ours):
    text = "orchestrator.refill = true\nckpt.interval = 2"
    assert load(text, theirs) == load(text, ours)


def test_sft_has_the_same_keys_without_the_trainers_table(load, caplog):
    theirs = 'model = { seq_len = 64, ac.freq = 2, attn = "sdpa", compile = "None" }\ndeployment.num_gpus = 2'
    expected = load("seq_len = 64\nactivation_checkpointing = true\ndeployment.num_train_gpus = 2", model=SFTConfig)
    assert load(theirs, model=SFTConfig) == expected
    assert without_effect(caplog) == {"model.ac.freq", "model.attn"}


def test_sfts_server_may_name_the_model_too(load):
    text = "inference.model.name = 'm'\neval.source = [{ env.taskset.id = 'a' }]"
    assert load(text, model=SFTConfig).model.name == "m"


def test_sft_names_their_defaults_for_its_data_and_can_take_them(load, caplog):
    text = 'max_steps = 30\ndata.name = "a/b"\nscheduler.type = "linear"'
    assert load(text, model=SFTConfig).batch_size == 32
    assert {"data.batch_size", "data.seq_len", "scheduler.decay_steps"} < left_out(caplog)
    theirs = load(text, "--defaults prime-rl", SFTConfig)
    assert (theirs.batch_size, theirs.data.batch_size, theirs.train_seq_len) == (None, 128, 128)
    assert theirs.scheduler.decay_steps == 10


@pytest.mark.parametrize(("evals", "nodes"), [("", 3), ("eval.source = [{ env.taskset.id = 'a' }]", 7)])
def test_sfts_job_has_nodes_to_serve_only_for_evals(load, tmp_path, evals, nodes):
    deployment = MULTI_NODE if evals else MULTI_NODE.replace("num_infer_nodes = 2", "")
    script = write_script(
        compile_spec(load(f"slurm = {{}}\n{evals}{deployment}", model=SFTConfig)), RunFolder(tmp_path)
    )
    assert {f"--nodes={nodes}", "--gpus-per-node=4", "prime_rl.entrypoints.sft"} < set(script.read_text().split())


def test_the_word_none_stays_text_where_text_belongs(load):
    config = load('run.name = "None"\ninference.vllm.served_model_name = "None"\nenv_vars.A = "None"')
    assert {config.run.name, config.inference.vllm["served_model_name"], config.env_vars["A"]} == {"None"}


def test_an_argument_of_vllm_that_is_turned_off_can_be_saved(load):
    config = load('inference.model.max_model_len = "None"', "--inference.vllm.seed None --inference.vllm.block-size 32")
    assert load(tomli_w.dumps(config.as_data())).inference.vllm == {"block_size": 32}
    assert (
        vllm_options(compile_spec(config), place(config.deployment, [], num_servers=1, trains=True))["max_model_len"]
        is None
    )


def test_a_later_layer_wins_under_either_name(load):
    text = "orchestrator.seq_len = 900\n[trainer.model]\nep = 8\nac.freq = 1" + SOURCE.replace(".source", ".env")
    flags = "--seq-len 700 --trainer.model.ep 1 --no-trainer.model.ac --orchestrator.train.source.0.ratio 2"
    config = load(text, flags)
    assert (config.seq_len, config.trainer.activation_checkpointing) == (700, False)
    assert config.orchestrator.train.source[0].ratio == 2
    assert load("seq_len = 900", "--orchestrator.seq-len 700").seq_len == 700


@pytest.mark.parametrize(("shape", "min_lr"), [("cosine", 1e-7), ("constant", None)])
def test_another_shape_of_decay_keeps_the_floor(load, shape, min_lr):
    text = "trainer.scheduler = { type = 'linear', min_lr = 1e-7, decay_steps = 3 }"
    assert load(text, f"--trainer.scheduler.type {shape}").trainer.scheduler.min_lr == min_lr


def test_another_optimiser_keeps_the_betas_that_were_set(load):
    optim = load("trainer.optim.betas1 = 0.8", "--trainer.optim.type muon").trainer.optim
    assert (optim.betas1, optim.betas2) == (0.8, 0.95)


def test_an_arm_may_use_their_keys(load):
    config = load("paired.arms = { a = {}, b.orchestrator.seq_len = 300 }")
    assert [arm.seq_len for _, arm in arm_configs(config, config.paired, "")] == [2048, 300]


@pytest.mark.parametrize("model", [RLConfig, SFTConfig])
def test_one_notice_lists_every_key_that_has_no_effect(load, caplog, model):
    keys = {key for rule in RULES if isinstance(rule, NoEffect) for key in rule.keys_in(model)}
    config = load("\n".join(f"{key} = {'false' if key.endswith('_offload') else 1}" for key in keys), model=model)
    assert without_effect(caplog) == keys
    asked_for = {key: value for key, value in flatten(config.as_data()).items() if value is True}
    tables = "monitors.wandb = {}\n" + "val.data = {}\n" * (model is SFTConfig)  # any key in one switches it on
    assert config == load(tables + "\n".join(f"{key} = true" for key in asked_for if "val." not in key), model=model)


def test_an_empty_table_of_theirs_and_a_refused_feature_that_is_off_are_listed_too(load, caplog):
    load('model.vlm = "None"\n[trainer.model.ac_offloading]\n[monitors.prime]')
    assert without_effect(caplog) == {"model.vlm", "trainer.model.ac_offloading", "monitors.prime"}


def test_routing_replay_goes_before_their_table_for_compiling(load, caplog):
    assert not load("trainer.enable_router_replay = true\n[trainer.model.compile]").trainer.model.compile
    assert without_effect(caplog) == {"trainer.model.compile"}
    assert load("[trainer.model.compile]\nfullgraph = true").trainer.model.compile


@pytest.mark.parametrize("rule", [rule for rule in RULES if isinstance(rule, Refused)], ids=lambda rule: rule.feature)
def test_a_refusal_has_the_line_the_key_and_the_nearest_thing(load, rule):
    value = next((f'"{name}"' for name in re.findall("`(.*)`", rule.feature)), 2)
    for model in (RLConfig, SFTConfig):
        for key in rule.keys_in(model):
            key = key.replace(".N.", ".0.")
            with pytest.raises(UserError, match=re.escape(f"theirs.toml, line 2: {key}: ")) as caught:
                load(f"seed = 1\n{key} = {value}", model=model)
            assert rule.feature in str(caught.value) and rule.nearest in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer.model.atn = 1", "line 1: trainer.model.atn: unknown key. The nearest valid one is `attn`"),
        ("trainer.model.ac.frq = 1", "line 1: trainer.model.ac.frq: unknown key. The nearest valid one is `freq`"),
        ("trainer.model.compile.fulgraph = 1", "`fullgraph`"),
        ("trainer.model.ac_offloading.pin_memry = 1", "`pin_memory`"),
        ("orchestrator.model.lora.nme = 'a'", "orchestrator.model.lora.nme: unknown key"),
        ("wandb.projct = 'a'", "`project`"),
        ("orchestrator.model = 3", "orchestrator.model: unknown key"),
        ("trainer.model.ac = 3", "valid boolean"),
        ("orchestrator.renderer.enable_thinkng = true", "`enable_thinking`"),
        ("orchestrator.renderer = { name = 'qwen3', tool_parser = 'qwen3' }", "`qwen3` has no such option"),
        ("seq_len = 900\norchestrator.seq_len = 800", "line 2: orchestrator.seq_len: here this is `seq_len`"),
        ("model = []\ntrainer.model.name = 'a'", "trainer.model.name: here this is `model`"),
        (TEACHER % '["http://127.0.0.1:1", "http://127.0.0.1:2"]', "base_url: this should be a valid string"),
        ("deployment.type = 'cluster'", "line 1: deployment.type: this should be 'single_node' or 'multi_node'"),
        ("deployment.num_train_nodes = 2", 'needs deployment.type = "multi_node"'),
        (MULTI_NODE, "line 3: deployment.type: several nodes need [slurm]"),
        (MULTI_NODE.replace("3", "true"), "num_train_nodes: this should be a whole number of at least 1"),
        (f"slurm.num_train_nodes = 2{MULTI_NODE}", "only one of the two tables"),
        (f"slurm = {{}}\ninference.parallel.tp = 8{MULTI_NODE}", "4 GPUs, too few"),
        ("env_vars.CUDA_VISIBLE_DEVICES = '0'", "the launcher gives each process its GPUs"),
        (f"{SOURCE}interval = 2", "takes no num_examples or interval"),
        ('defaults = "prime-rl"', "max_steps is unbounded in prime-rl"),
    ],
)
def test_a_mistake_is_still_an_error(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text)


def test_their_nodes_become_our_job(load, caplog, tmp_path, monkeypatch):
    slurm = "slurm = { job_name = 'riddles', pre_run_command = 'export FIRST=ran; echo $FIRST' }"
    text = f"{slurm}\nweight_broadcast.type = 'nccl'\ninference.vllm.tensor_parallel_size = 2{MULTI_NODE}"
    config = load(text)
    assert (config.slurm.num_train_nodes, config.slurm.num_infer_nodes) == (3, 4)
    assert (config.weight_broadcast.type, without_effect(caplog)) == ("filesystem", {"weight_broadcast.type"})
    placement = place(config.deployment, list("0123"), num_servers=1, trains=True, apart=True)
    assert (len(placement.train_gpus), vllm_options(compile_spec(config), placement)["data_parallel_size"]) == (4, 2)
    monkeypatch.setattr("sys.executable", "echo")
    script = write_script(compile_spec(config), RunFolder(tmp_path))
    assert {"--job-name=riddles", "--nodes=7", "--gpus-per-node=4"} < set(script.read_text().split())
    assert subprocess.check_output(["bash", script], text=True).startswith("ran\n-m prime_rl")
    assert load(text, "--no-slurm").deployment == RLConfig().deployment
    assert "deployment.num_train_nodes" in without_effect(caplog)


def test_defaults_that_differ_are_named_and_can_be_taken(load, caplog):
    text = f"max_steps = 5\nseq_len = 4096\norchestrator.group_size = 4\n[orchestrator.eval]{SOURCE}"
    text += "sampling.max_completion_tokens = 99"
    ours = load(text)
    assert "  orchestrator.eval.sampling.max_completion_tokens is unset here, and unbounded there" in caplog.text
    named = left_out(caplog)
    assert load(text, "--defaults own").as_data() == ours.as_data() and not caplog.messages
    theirs = flatten(load(text, "--defaults prime-rl").as_data())
    assert not caplog.messages
    changed = {key: value for key, value in theirs.items() if flatten(ours.as_data()).get(key) != value}
    assert named == changed.keys() - {"monitors.wandb.samples"}
    assert changed == {
        "orchestrator.eval.sampling.max_completion_tokens": 4095,
        "orchestrator.eval.num_examples": -1,
        "orchestrator.eval.interval": 100,
        "orchestrator.renderer.name": "auto",
        "trainer.loss.max_ratio": 10_000,
        "trainer.loss.kept_mass_coef": 0,
        "monitors.wandb.mode": "disabled",
        "monitors.wandb.samples": 8,
    }
    load(tomli_w.dumps(ours.as_data()))  # as each process of the run does
    assert not caplog.messages


def test_a_key_that_is_set_in_another_way_is_not_named(load, caplog):
    text = "trainer.loss = { max_importance_ratio = 5, kept_mass_coef = 1 }\n"
    text += "trainer.scheduler.type = 'cosine'\n[monitors.wandb]"
    load(f"{text}{SOURCE}group_size = 4\n")
    assert left_out(caplog) == {"max_steps", "orchestrator.renderer.name", "trainer.scheduler.warmup_steps"}


def test_our_own_configs_get_no_notice(caplog):
    for path in (*SHIPPED_CONFIGS.rglob("*.toml"), *(ROOT / "examples").glob("*.toml")):
        load_config(SFTConfig if path.stem.endswith("sft") else RLConfig, ["@", str(path)])
    assert not caplog.messages


def test_each_eval_source_has_its_own_size_and_interval(load):
    sources = "[{ env.taskset.id = 'a', interval = 3, num_examples = -1 }, { env.taskset.id = 'b' }]"
    evals = load(f"orchestrator.eval = {{ interval = 4, num_examples = 9, source = {sources} }}").orchestrator.eval
    due = {name: [step for step in range(11) if evals.due(step, 10, name)] for name in ("a", "b", None)}
    assert due == {"a": [0, 3, 6, 9, 10], "b": [0, 4, 8, 10], None: [0, 3, 4, 6, 8, 9, 10]}
    assert (evals.max_examples("a"), evals.max_examples("b")) == (None, 9)


def rows_under(heading):
    """Each key in the first cell of a row of the page's table, with the other cells."""
    section = (ROOT / "docs/migrating.md").read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.split("\n") if line.startswith("| `")]
    return [(key, *rest) for first, *rest in rows for keys in re.findall("`(.*?)`", first) for key in expand(keys)]


def test_the_page_gives_each_key_the_fate_that_the_rules_do():
    page = {(key, fate): note for key, fate, note in rows_under("What becomes of each key")}
    fates = {NoEffect: "no effect", Refused: "refused"}
    ruled = {(key, fates.get(type(rule), "works")): rule for rule in RULES for key in expand(rule.keys)}
    assert ruled.keys() <= page.keys()
    for key, fate in page.keys() - ruled.keys():  # our own settings have these
        assert fate != "no effect" and any(type_at(model, key.split(".")) for model in (RLConfig, SFTConfig)), key
    for row, rule in ruled.items():
        if isinstance(rule, Works) and rule.to:
            assert f"`{re.sub(r'[.][*]$|(?<=vllm).*', '', rule.to)}`" in page[row], row
    assert {key for key, *_ in rows_under("Defaults that differ")} == {default.keys for default in DEFAULTS}
