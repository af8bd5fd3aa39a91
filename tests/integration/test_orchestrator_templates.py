"""What a row or a harness gives the chat template, as a real server gets it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig, LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.tasks.conversations import load_conversations
from prime_rl.trainer.demonstrations import Turns
from tests.integration.orchestrating import play, prompt_of, rollouts, settings

HARNESS = str(Path(__file__).with_name("settings_taskset.py"))
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ effort }}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
REWARDS = """
def opened(completions):
    return [text.startswith("<think>") + number / 10 for number, text in enumerate(completions)]
"""
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def test_a_row_is_sent_as_sft_reads_it_and_rewards_see_that_its_prompt_opened_the_reasoning(tiny_server, tmp_path):
    model = shutil.copytree(tiny_server.model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    row = {"instruction": "Tide?", "input": "Brest", "output": "Low.", "system": "Go.", "tools": TOOLS}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row | {"chat_template_kwargs": {"effort": "!"}}))
    (tmp_path / "rewards.py").write_text(REWARDS)
    source = {"data": {"path": path, "eval_fraction": 0}, "rewards": [f"{tmp_path}/rewards.py:opened"]}
    server = SimpleNamespace(url=tiny_server.url, token=tiny_server.token, model=str(model))
    batch = rollouts(play(server, tmp_path / "run", settings(source, batch_size=4)))

    tokenizer = load_tokenizer(ModelConfig(name=str(model)))
    (shown,) = load_conversations(DemonstrationsConfig(path=path))
    (turn,) = Turns(tokenizer, RendererConfig(), LossMaskConfig()).of(shown)
    prompt = turn.token_ids[: turn.prompt_length].tolist()
    assert tokenizer.decode(prompt) == "tide!<|system|>Go.<|end|><|user|>Tide?\n\nBrest<|end|><|assistant|><think>"
    assert set(map(prompt_of, batch)) == {tuple(prompt)}
    assert sorted(rollout.reward for rollout in batch) == pytest.approx([1, 1.1, 1.2, 1.3])


@pytest.mark.parametrize(
    ("sends", "complaint"),
    [
        ({"tools": TOOLS}, r"has tools.*would leave out"),
        ({"messages": [{"role": "user", "content": "a" * 5_000_000}]}, r"limit for a prompt .* is 4,000,000"),
    ],
    ids=["tools", "size"],
)
def test_a_request_that_cannot_become_a_prompt_is_named(sends, complaint, tiny_server, tmp_path):
    source = {"env": {"taskset": {"id": HARNESS, "sends": sends, "notes": tmp_path / "notes"}}}
    config = settings(source, batch_size=2, group_size=2, max_top_ups=0, renderer={"tool_parser": "qwen3"})
    with pytest.raises(UserError, match=complaint):
        play(tiny_server, tmp_path / "run", config)
