"""The memory plan, and the choice of GPUs, with a stand-in for `nvidia-smi`."""

import json
import os
import re

import pytest

from prime_rl import Trainer, host
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.launcher import commands, launch, plan
from prime_rl.launcher.placement import GIB, Placement
from prime_rl.launcher.preflight import Findings
from prime_rl.launcher.server_process import settings_for_a_script
from prime_rl.models import gpus
from prime_rl.models.local import parameter_count
from prime_rl.models.sizes import ModelSizes
from tests.published_models import MODELS, publish

QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
SHAPES = {"0.6B": (1024, 3072, 28, 16, True), "4B": (2560, 9728, 36, 32, True), "8B": (4096, 12288, 36, 32, False)}
TASK = "--orchestrator.train.source.0.env.taskset.id reverse-text"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in SHAPES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(QWEN3 | dict(zip(KEYS, shape, strict=True))))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_gpus(*used_mib, total_mib=81559):
        listed = "".join(f"GPU {at}: H100\n" for at in range(len(used_mib)))
        memory = "".join(f"{at}, GPU-{at}, {total_mib}, {used}\n" for at, used in enumerate(used_mib))
        cases = f'-L) printf "{listed}";; *driver*) echo 535.104;; *) printf "{memory}";;'
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {cases} esac\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return with_gpus


def spec_of(flags):
    return compile_spec(load_config(RLConfig, flags.split()))


def planned(flags):
    spec = spec_of(f"{flags} {TASK} --deployment.gpu-memory-gib 79.6")
    return plan.plan_ahead(spec, is_at_hand=False)


def test_sizes_are_those_that_qwen3s_model_cards_give(tmp_path):
    assert [round(ModelSizes.of(tmp_path / name).parameters / 1e9, 1) for name in SHAPES] == [0.6, 4.0, 8.2]
    assert ModelSizes.of(tmp_path / "8B").cache_bytes(1, 2) == 144 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_config_gives_the_size_of_the_trained_model(name, tmp_path):
    trainer = Trainer(folder := publish(name, tmp_path / "model"), dtype="float32")
    counted = sum(
        each.numel() for key, each in trainer.policy.master_weights.items() if each.ndim > 1 and "wpe" not in key
    )
    in_name_only = ModelSizes.of(folder).table * ("in name only" in name)
    assert ModelSizes.of(folder).parameters + in_name_only == pytest.approx(counted, rel=0.02)


@pytest.mark.parametrize(("recipe", "model"), [("4b_full", "4B"), ("8b_lora", "8B"), ("8b_full", "8B")])
def test_each_recipe_fits_and_samples_many_sequences(recipe, model):
    memory = planned(f"@ gpu/qwen3_{recipe} --model.name {model}")
    assert memory.fits and memory.sequences >= 16 and memory.settings["activation_checkpointing"]


def test_each_change_that_a_refusal_names_makes_the_job_fit():
    job = "--model.name 4B --seq-len 9216"
    with pytest.raises(UserError, match=r"needs about \d+ GiB on a GPU that has 80") as refusal:
        planned(job).require_fit()
    fixes = {
        "`offload_optimizer = true`": "--trainer.offload-optimizer",
        "LoRA": "--trainer.model.lora",
        "`deployment.num_train_gpus = 1`, and a GPU of its own for the server": "--deployment.num-train-gpus 1",
    }
    assert re.findall("\n- (.*)", str(refusal.value)) == list(fixes)
    assert all(planned(f"{job} {fix}").fits for fix in fixes.values())


def test_keys_that_are_set_stay_and_taking_turns_leaves_more_cache():
    job = "--model.name 4B --seq-len 9216 --trainer.offload-optimizer --trainer.activation-checkpointing"
    job += " --trainer.micro-batch-stretch 2.5"
    assert planned(f"{job} --deployment.take-turns").sequences > planned(job).sequences
    own = planned(f"{job} --inference.kv-cache-bytes {3 * GIB} --trainer.micro-batch-tokens 512")
    assert (own.sequences, own.settings["micro_batch_tokens"]) == (2, 512)
    with pytest.raises(UserError, match="KV cache of at least"):
        planned(f"{job} --inference.kv-cache-bytes {GIB}").require_fit()


def test_a_dry_run_plans_from_a_config_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("prime_rl.launcher.preflight.preflight", lambda *_, **__: Findings())
    flags = f"{TASK} --dry-run --deployment.gpu-memory-gib 80 --model.name"
    launch.launch(spec_of(f"{flags} 0.6B"))
    written = json.loads((path := tmp_path / "outputs/run/configs/memory.json").read_text())
    assert written["fits"] and written["trainer_gib"] == pytest.approx(sum(written["trainer"].values()), abs=0.03)
    assert re.search(
        "Trainer: weights 3.3.*Server: .*holds 128 sequences.*GiB of disk.*is valid", capsys.readouterr().out, re.S
    )
    with pytest.raises(UserError, match=r"(?s)It would fit with:.*LoRA"):
        launch.launch(spec_of(f"{flags} 8B"))
    assert not json.loads(path.read_text())["fits"] and "is valid" not in capsys.readouterr().out


def test_the_plan_has_what_the_trainer_holds_on_its_host(tmp_path):
    flags = f"--model.name 8B --dry-run --deployment.gpu-memory-gib 80 --deployment.num-train-gpus 4 {TASK}"
    config = load_config(RLConfig, [*flags.split(), "--output-dir", str(tmp_path)])
    commands.run_training(config)
    held = json.loads((config.run_dir / "configs/memory.json").read_text())["host"]
    expected = {"last broadcast": 2 * 8.19e9 / GIB, "checkpoint's copy": 12 * 8.19e9 / GIB}
    assert held == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "9000", "job/memory.stat": "anon 2000\nfile 5", "job/step/memory.max": "max"},
        ),
        ("0::/", {"memory.max": "9000", "memory.stat": "anon 2000"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "9000", "memory/job/memory.stat": "total_rss 2000"}),
    ],
)
def test_free_memory_is_within_the_limit_of_any_enclosing_cgroup(tmp_path, monkeypatch, line, files):
    for name, content in (files | {"own": f"3:cpu:/\n{line}\n"}).items():
        write_atomically(tmp_path / name, content.encode())
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert host.available_memory() == 7000


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_fetched(machine):
    machine(0)
    with pytest.raises(UserError, match="It would fit with"):
        plan.plan(spec_of(f"{TASK} --model.name 8B"))  # whose folder has none


@pytest.mark.parametrize(("total_mib", "used_mib"), [(24564, 0), (81559, 0), (81559, 40000)])
def test_the_reference_job_runs_on_one_gpu_with_the_cache_that_it_needs(machine, total_mib, used_mib):
    machine(used_mib, total_mib=total_mib)
    spec = spec_of("@ reverse_text/qwen3 --model.name 0.6B")
    memory = plan.plan_memory(spec, plan.place_processes(spec))
    settled = memory.settle(spec)
    assert (
        memory.fits
        and memory.sequences >= 16
        and None not in settled.trainer.model_dump(include=set(memory.settings)).values()
    )
    taken = settled.inference.vllm["gpu_memory_utilization"] * total_mib * 2**20
    assert settled.inference.kv_cache_bytes + GIB < taken < settled.inference.kv_cache_bytes + 4 * GIB


def test_a_hybrid_runs_no_more_sequences_than_its_cache_has_states_for(tmp_path):
    linear = {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    (path := tmp_path / "4B/config.json").write_text(json.dumps(json.loads(path.read_text()) | linear))
    memory = planned(flags := "--model.name 4B --trainer.model.lora --orchestrator.batch-size 16")
    served = memory.settle(spec_of(f"{flags} {TASK}")).inference
    assert 16 <= served.vllm["max_num_seqs"] < served.kv_cache_bytes / (27 * 32 * 128 * 128 * 4)


def test_busy_gpus_are_left_alone(machine):
    machine(75000, 500, 40000, 0)
    placement = plan.place_processes(spec_of(TASK))
    assert (placement.server_gpus, placement.train_gpus) == ([["1"]], ["3"])
    assert gpus.fullest(["1", "GPU-2"]).free_bytes == (81559 - 40000) * 2**20


def test_a_server_alone_takes_a_free_gpu_and_shares_it_if_asked(machine, tiny_model, monkeypatch):
    machine(75000, 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("prime_rl.inference.server.serve", lambda config, *_: served.append(config))
    served = []
    for flags in ([], ["--deployment.share-gpus"]):
        commands.run_server(load_config(RLConfig, ["--model.name", str(tiny_model), *flags]))
        assert os.environ.pop("CUDA_VISIBLE_DEVICES") == "1"
    served.append(settings_for_a_script(InferenceConfig(), tiny_model, ["1"])[1])
    assert served[0].kv_cache_bytes is None and "gpu_memory_utilization" not in served[0].vllm
    assert all(
        20 * GIB < each.kv_cache_bytes < 30 * GIB and each.vllm["gpu_memory_utilization"] < 0.4 for each in served[1:]
    )


@pytest.mark.parametrize(("more", "fraction"), [({}, 0.9), ({"keep_kv_cache": False}, None)])
def test_a_server_that_keeps_its_cache_leaves_room_for_an_update(more, fraction):
    spec = compile_spec(RLConfig(orchestrator={"concurrency": {"mode": "continuous", **more}}), "inference")
    assert plan.vllm_options(spec, Placement([], [["0"]])).get("gpu_memory_utilization") == fraction
    assert "gpu_memory_utilization" not in plan.vllm_options(spec, Placement([], [[]]))


def test_a_gpu_that_torch_or_triton_cannot_use_is_refused(machine, tiny_model, monkeypatch):
    machine(0)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=r"its driver is 535\.104"):
        Trainer(tiny_model)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("sysconfig.get_path", lambda _: "/nowhere")
    with pytest.raises(UserError, match=r"Python\.h"):
        gpus.require_usable_gpus()
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UserError, match="C compiler"):
        gpus.require_usable_gpus()


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_quantised_checkpoint_is_refused_at_the_start(tmp_path, method):
    (tmp_path / "8B/config.json").write_text(
        json.dumps({"text_config": {"quantization_config": {"quant_method": method}}})
    )
    with pytest.raises(UserError, match=rf"quantised \({method}\).*bfloat16"):
        launch.launch(spec_of(f"{TASK} --model.name 8B --dry-run"))


def test_a_second_copy_of_the_weights_is_not_counted(tmp_path):
    count = parameter_count(folder := publish(next(iter(MODELS)), tmp_path / "model"))
    (folder / "consolidated.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    assert parameter_count(folder) == count
