"""A model that calls a real tool server with its own tokens, and the trainer's step on those rollouts."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Regex, pre_tokenizers

from prime_rl.configs.sft import FineTuneConfig
from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.data.conversations import Conversation
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.run import Run
from prime_rl.tiny_model import character_tokenizer, save_random_model
from prime_rl.trainer.rl import train
from prime_rl.trainer.sft import fine_tune
from tests.integration.orchestrating import metrics, play, rollouts, settings
from tests.integration.servers import start_server

TOOLS = Path(__file__).with_name("tool_taskset.py")
QWEN3 = {"name": "qwen3"}


@pytest.fixture
def tokenizer():
    """Qwen3's marks, with characters. A long text is one unknown token, which makes the prompt about tools short."""
    tokenizer = character_tokenizer(vocab_size=0)
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    phrases = ['{"name": "add", "arguments": {"a": ', ', "b": ', "The sum is "]
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", *tags, *phrases, "assistant", "user"])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]{20,}|[\s\S]"), "isolated")
    return tokenizer


def demonstration(a, b):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": a, "b": b}}}]}
    call["reasoning_content"] = "!"  # with none, the template would render the call otherwise than it is sampled
    result, answer = {"role": "tool", "content": f"The sum is {a + b}."}, {"role": "assistant", "content": str(a + b)}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    return Conversation([{"role": "user", "content": "Add."}, call, result, answer], tools=tools)


@pytest.fixture
def caller(tokenizer, tmp_path):
    """A tiny model that has learnt to call `add` with two numbers of its choice."""
    save_random_model(RandomModelConfig(num_layers=2, hidden_size=64), tmp_path / "random")
    tokenizer.save_pretrained(tmp_path / "random")
    shown = itertools.cycle([demonstration(a, b) for a in range(1, 4) for b in range(1, 4)])
    config = FineTuneConfig(
        max_steps=300, batch_size=9, optim={"lr": 4e-3}, scheduler={"type": "linear"}, renderer=QWEN3
    )
    model = ModelConfig(name=str(tmp_path / "random"), dtype="float32")
    fine_tune(config, model, shown, tmp_path / "caller", seq_len=256, seed=0, on_step=lambda *_: None)
    return tmp_path / "caller"


def test_a_multi_turn_environment_with_a_real_tool_trains(caller, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TOOLS.parent), prepend=":")  # verifiers starts the server as a module
    source, sampling = {"env": {"taskset": {"id": str(TOOLS)}}}, {"min_p": 0.3, "max_completion_tokens": 24}
    with start_server(caller, dtype="float32") as server:
        config = settings(source, sampling=sampling, batch_size=3, group_size=3, renderer=QWEN3)
        folder = play(server, tmp_path / "run", config, seq_len=256)

    batch = rollouts(folder)
    transcripts = [each for each in read_transcripts(folder.transcript(1)) if each.episode is not None]
    assert len(batch) == 3 and metrics(folder)["train/turns/mean"] == 2
    for rollout, transcript in zip(batch, transcripts, strict=True):
        own, given = (tokenizer.decode(rollout.token_ids[part]) for part in (rollout.sampled, ~rollout.sampled))
        arguments = json.loads(re.search("<tool_call>(.*)</tool_call>", own, re.DOTALL)[1])["arguments"]
        result = f"The sum is {arguments['a'] + arguments['b']}."
        assert result in given and "The sum" not in own
        _, call, answer, _ = transcript.messages
        assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == arguments
        assert (answer["role"], answer["content"]) == ("tool", result)
        assert transcript.rewards == {"letters": rollout.reward}

    model = ModelConfig(name=str(caller), dtype="float32")
    train(TrainerConfig(optim={"lr": 1e-3}), Run(folder, model, id="run", max_steps=1, seq_len=256, solo=True))
    trained = metrics(folder, part="trainer")
    assert trained["perf/tokens"] == sum(len(rollout.token_ids) for rollout in batch)
    assert trained["mismatch_kl/all/mean"] < 1e-8 and trained["optim/grad_norm"] > 0
    before, after = (load_file(path / "model.safetensors") for path in (caller, folder.weights))
    assert not any(torch.equal(before[name], after[name]) for name in before)
