"""The `evals` command, with real servers."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.configs.shared import ModelConfig
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.checkpoints import INFO_FILE, seal_checkpoint
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report
from prime_rl.tiny_model import SPECIAL_TOKENS
from prime_rl.trainer.state.restoring import export_checkpoint
from prime_rl.transport.wire import TOKEN_VARIABLE
from tests.integration.orchestrating import probe
from tests.integration.runs import BIN, run
from tests.peft_adapters import save_adapter

STORED = Path(__file__).parents[1] / "stored"
REPLY_TOKENS = 6


def add_checkpoint(folder, step):
    """The stored one, with other weights."""
    directory = shutil.copytree(folder.checkpoint(2), folder.checkpoint(step))
    (directory / INFO_FILE).unlink()
    (shard,) = directory.glob("*.safetensors")
    torch.manual_seed(step)
    tensors = {name: torch.randn_like(v) if name.startswith("model.") else v for name, v in load_file(shard).items()}
    if (embedding := tensors.get("model.model.embed_tokens.weight")) is not None:  # an adapter has none
        embedding[: len(SPECIAL_TOKENS)] = 0  # so that it writes plain text
    save_file(tensors, shard)
    seal_checkpoint(directory, step, "", {})


def plain(text):
    return re.sub(r"<\|\w+\|>", "", text).strip()


def greedy_reply(folder, messages):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = model.generate(prompt, do_sample=False, max_new_tokens=REPLY_TOKENS)[0, prompt.shape[1] :]
    return plain(tokenizer.decode(tokens))


def greedy_probe(directory):
    evals = {"source": [probe()], "num_examples": 2, "sampling": {"temperature": 0}}
    evals["sampling"]["max_completion_tokens"] = REPLY_TOKENS
    orchestrator = {"eval": evals, "transcripts": {"max_bytes": 2**20}}
    (config := directory / "probe.toml").write_text(tomli_w.dumps({"orchestrator": orchestrator}))
    return config


def greedy_replies(folder, step, model):
    """Those of the step's eval, which must be what `model` gives."""
    replies = set()
    for transcript in read_transcripts(folder.transcript(step, is_eval=True)):
        *prompt, reply = transcript.messages
        assert plain(reply["content"] or "") == greedy_reply(model, prompt)
        replies.add(reply["content"])
    return replies


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_every_checkpoint_of_a_version_1_run_is_scored_on_its_own_weights(tmp_path):
    old, exports = RunFolder(shutil.copytree(STORED / "v1", tmp_path / "old")), {}
    add_checkpoint(old, 5)
    add_checkpoint(old, 9)
    for step in (2, 5, 9):
        exports[step] = tmp_path / f"export_{step}"
        export_checkpoint(old.checkpoint(step), ModelConfig(name=str(old.weights), dtype="float32"), exports[step])
    shutil.rmtree(old.weights)
    shutil.copytree(exports[9], old.weights)  # so vLLM starts from an export
    before = contents(old.path)

    scored = run("evals", [old.path, "@", greedy_probe(tmp_path)], tmp_path, "scores")

    assert contents(old.path) == before and [line["step"] for line in scored.metrics] == [2, 5, 9]
    folder, replies = RunFolder(scored.folder), set()
    for step, export in exports.items():
        replies |= greedy_replies(folder, step, export)
    assert len(replies) >= 3 and not folder.broadcasts.exists()
    assert (folder.logs / "inference.log").read_text().count("matches the trainer's checksums") == 3
    assert f"{scored.metrics[1]['eval/probe/avg@1']:.3f} ± " in scored.output and "step 0 is left out" in scored.output
    printed = subprocess.check_output([BIN / "compare", folder.path, "--json"])
    assert json.loads(printed)["arms"][0]["figures"]["eval_reward"]["mean"] == scored.metrics[2]["eval/reward/mean"]


def test_a_stored_lora_run_is_scored_on_its_base_and_then_with_each_adapter(tmp_path):
    old, base = RunFolder(shutil.copytree(STORED / "lora_v1", tmp_path / "old")), STORED / "v2/weights"
    add_checkpoint(old, 5)
    models = {0: base, 2: tmp_path / "export_2", 5: tmp_path / "export_5"}
    for step in (2, 5):
        export_checkpoint(old.checkpoint(step), ModelConfig(name=str(base), dtype="float32"), models[step])

    scored = run("evals", [old.path, "@", greedy_probe(tmp_path), "--steps", "0,2,5"], tmp_path, cwd=STORED.parents[1])

    folder = RunFolder(scored.folder)
    replies = {step: greedy_replies(folder, step, model) for step, model in models.items()}
    assert replies[0] != replies[5]
    assert (folder.logs / "inference.log").read_text().count("matches the trainer's checksums") == 2


def test_an_adapter_is_scored_and_fine_tuned_as_the_model_that_it_makes(tiny_model, tmp_path):
    save_adapter(tiny_model, adapter := tmp_path / "adapter").merge_and_unload().save_pretrained(
        merged := tmp_path / "merged"
    )
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(merged)
    flags = ["--model.name", adapter, "--model.dtype", "float32", "--seq-len", 64]

    scored = run(
        "evals", ["@", greedy_probe(tmp_path), *flags, "--inference.kv-cache-bytes", 2**26], tmp_path, "scores"
    )
    assert greedy_replies(RunFolder(scored.folder), 0, merged)

    (table := tmp_path / "shown.csv").write_text("prompt,completion\nab,ba\n")
    tuned = run("sft", [*flags, "--data.path", table, "--max-steps", 1, "--optim.lr", 1e-9], tmp_path)
    weights = (load_file(path / "model.safetensors") for path in (RunFolder(tuned.folder).weights, merged))
    torch.testing.assert_close(*weights)


def test_a_model_is_scored_by_a_training_config_with_no_eval_table(tiny_server, tmp_path):
    train = {"source": [probe("a", "b", "c", "raise")], "sampling": {"max_completion_tokens": 4}}
    settings = {"seq_len": 64, "model": {"name": tiny_server.model}, "monitors": {"wandb": {"mode": "disabled"}}}
    settings["orchestrator"] = {"train": train, "client": {"base_url": tiny_server.url}}
    (config := tmp_path / "train.toml").write_text(tomli_w.dumps(settings))
    flags = ["--orchestrator.eval.group-size", 4, "--orchestrator.eval.samplings.greedy.temperature", 0]

    scored = run("evals", ["@", config, *flags], tmp_path, env={TOKEN_VARIABLE: tiny_server.token})

    (line,), (sampled, _) = scored.metrics, read_report(RunFolder(scored.folder), 0, "eval").scores
    assert line["eval/probe/avg@4"] == pytest.approx(np.sum(list(sampled.rewards.values())) / 16)
    assert list(sampled.failed.values()) == [4]
    assert f"{line['eval/probe/avg@4']:.3f} ± {line['eval/probe/avg@4/stderr']:.3f}" in scored.output
    assert all(word in scored.output for word in ("pass@4", "probe, greedy", "25.0% of the rollouts of probe were"))
