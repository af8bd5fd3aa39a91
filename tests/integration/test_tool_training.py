"""A model that calls a real tool server with its own tokens, trained by `rl` with the dashboard open beside it."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file
from tokenizers import Regex, pre_tokenizers

from prime_rl.configs.shared import RandomModelConfig
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.tasks.conversations import Conversation
from prime_rl.tiny_model import character_tokenizer, save_random_model
from tests.integration.dashboards import search, serving, watched_page
from tests.integration.orchestrating import metrics, rollouts
from tests.integration.runs import BIN, read_metrics, running
from tests.peft_adapters import save_adapter
from tests.sft_cases import fine_tune

TOOLS = Path(__file__).with_name("tool_taskset.py")
QWEN3 = {"name": "qwen3"}
SCHEMAS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
OPENING = '{"name": "add", "arguments": {"a": '
MALFORMED = f"<tool_call>\n{OPENING}oops\n</tool_call>"


@pytest.fixture(scope="module")
def tokenizer():
    """Qwen3's marks, with characters. A long text is one unknown token, which makes the prompt about tools short."""
    tokenizer = character_tokenizer(vocab_size=0)
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    phrases = [OPENING, ', "b": ', ', "city": "Москва"', "The sum is "]
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", *tags, *phrases, "assistant", "user"])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]{20,}|[\s\S]"), "isolated")
    return tokenizer


def demonstration(a, b):
    function = {"name": "add", "arguments": {"a": a, "b": b, "city": "Москва"}}
    call = {"role": "assistant", "tool_calls": [{"function": function}]}
    call["reasoning_content"] = "!"  # with none, the template would render the call otherwise than it is sampled
    result, answer = {"role": "tool", "content": f"The sum is {a + b}."}, {"role": "assistant", "content": str(a + b)}
    return Conversation([{"role": "user", "content": "Add."}, call, result, answer], tools=SCHEMAS)


def slip():
    call = {"role": "assistant", "reasoning_content": "!", "content": MALFORMED}
    return Conversation([{"role": "user", "content": "Slip."}, call], tools=SCHEMAS)


@pytest.fixture(scope="module")
def caller(tokenizer, tmp_path_factory):
    """A tiny model that has learnt to call `add` with two numbers of its choice, and to botch the call when told to."""
    tmp_path = tmp_path_factory.mktemp("caller")
    save_random_model(RandomModelConfig(num_layers=2, hidden_size=64), tmp_path / "random")
    tokenizer.save_pretrained(tmp_path / "random")
    shown = itertools.cycle([slip(), *(demonstration(a, b) for a in range(1, 4) for b in range(1, 4))])
    settings = {"max_steps": 300, "batch_size": 10, "optim": {"lr": 4e-3}, "scheduler": {"type": "linear"}}
    fine_tune(tmp_path / "random", tmp_path / "caller", shown, seq_len=256, renderer=QWEN3, **settings)
    return tmp_path / "caller"


def read_both_calls(page, url):
    page.goto(url)
    page.locator(".runs li", has_text="Step 1 of 2").get_by_text("Search").click()
    search(page, "москва")
    expect(page.locator(".result .flag").first).to_have_text("tool call")
    page.locator(".result .entry").first.click()
    expect(page.locator(".call .text")).to_contain_text('"city": "Москва"')
    expect(page.locator(".call mark")).to_have_text("Москва")
    page.go_back()
    search(page, "oops")
    page.locator(".result .entry", has_text="oops").first.click()
    expect(page.locator("h1 .flag")).to_have_text("1 malformed tool call")
    expect(page.locator("[data-role=assistant] .text:not(.reasoning)")).to_have_text(MALFORMED)


def test_a_multi_turn_environment_with_a_real_tool_trains_and_is_read_live(caller, tokenizer, browser, tmp_path):
    sampling = {"min_p": 0.3, "max_completion_tokens": 24}
    train = {"sampling": sampling, "source": [{"name": "tools", "env": {"taskset": {"id": str(TOOLS)}}}]}
    config = {
        **{"max_steps": 2, "seq_len": 256, "model": {"name": str(caller), "dtype": "float32"}},
        "orchestrator": {"batch_size": 8, "group_size": 4, "renderer": QWEN3, "train": train},
        **{"trainer": {"optim": {"lr": 1e-5}}, "inference": {"kv_cache_bytes": 2**26}},
        **{"deployment": {"cpu_threads": 1}, "monitors": {"wandb": {"mode": "disabled"}}},
    }
    (tmp_path / "tools.toml").write_text(tomli_w.dumps(config))
    (hold := tmp_path / "hold").touch()
    folder = RunFolder(tmp_path / "run")
    # verifiers starts the tool's server as a module.
    env = {"HELD_RUN": str(folder.path), "PYTHONPATH": f"{TOOLS.parent}:{os.environ.get('PYTHONPATH', '')}"}
    with running("rl", ["@", tmp_path / "tools.toml"], tmp_path, env=env) as run, watched_page(browser) as page:
        run.wait_for(folder.marker.exists)
        with serving(folder.path) as url:
            run.wait_for_step(1)
            read_both_calls(page, url)
            page.get_by_role("link", name="Curves").click()
            expect(page.locator(".runs li")).to_contain_text("Step 1 of 2")
            hold.unlink()
            assert run.process.wait(240) == 0, run.output
            expect(page.locator(".runs li")).to_contain_text("Finished at step 2")

    for text, shown in {"москва": '"city": "Москва"})', "oops": f"{OPENING}oops"}.items():
        assert shown in subprocess.check_output([BIN / "rollouts", folder.path, "--text", text], text=True)

    batch = rollouts(folder)
    transcripts = [each for each in read_transcripts(folder.transcript(1)) if each.episode is not None]
    assert len(batch) == 4  # the slips all earn the same, so they have no signal
    assert (metrics(folder)["train/malformed_tool_calls"], metrics(folder)["train/turns/mean"]) == (4, 1.5)
    for rollout, transcript in zip(batch, transcripts, strict=True):
        own, given = (tokenizer.decode(rollout.token_ids[part]) for part in (rollout.sampled, ~rollout.sampled))
        arguments = json.loads(re.search("<tool_call>(.*)</tool_call>", own, re.DOTALL)[1])["arguments"]
        result = f"The sum is {arguments['a'] + arguments['b']}."
        assert result in given and "The sum" not in own
        _, call, answer, _ = transcript.messages
        assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == arguments
        assert (answer["role"], answer["content"]) == ("tool", result)
        assert transcript.rewards == {"letters": rollout.reward}

    trained = metrics(folder, part="trainer")
    assert trained["perf/tokens"] == sum(len(rollout.token_ids) for rollout in batch)
    assert trained["mismatch_kl/all/mean"] < 1e-8 and trained["optim/grad_norm"] > 0
    before, after = (load_file(path / "model.safetensors") for path in (caller, folder.weights))
    assert not any(torch.equal(before[name], after[name]) for name in before)


SCRIPT = """
import sys
import prime_rl
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

def add(a: int, b: int, city: str) -> str:
    return f"The sum is {a + b}."

async def solve(client, model, prompt):
    agent = Agent(OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client)), tools=[add])
    return float((await agent.run(prompt)).output)

prime_rl.train(
    model={"name": sys.argv[1], "dtype": "float32"},
    data={"dataset": [{"prompt": "Add.", "number": n} for n in range(4)], "eval_fraction": 0},
    agent=solve,
    max_steps=2,
    seq_len=256,
    trainer={"epochs": 2, "mini_batches": 2, "optim": {"lr": 1e-4}, "model": {"lora": {"rank": 2}}},
    orchestrator={
        **{"batch_size": 8, "group_size": 4, "async_level": 0, "renderer": {"name": "qwen3"}},
        "train": {"sampling": {"min_p": 0.3, "max_completion_tokens": 24}},
    },
    inference={"kv_cache_bytes": 2**26},
    deployment={"cpu_threads": 1},
    monitors={"wandb": {"mode": "disabled"}},
)
"""


def test_an_agent_of_pydantic_ai_trains_from_pefts_adapter_with_several_updates_a_step(caller, tokenizer, tmp_path):
    save_adapter(caller, tmp_path / "adapter", lora_alpha=1)
    (tmp_path / "mine.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "mine.py", "adapter"], cwd=tmp_path, check=True, timeout=400)
    folder = RunFolder(tmp_path / "outputs/run")
    for step in read_metrics(folder.path):
        assert step["mismatch_kl/all/mean"] < 1e-6 and step["drift/mismatch_kl/last"] > step["mismatch_kl/all/mean"]
    for rollout in rollouts(folder):
        own, given = (tokenizer.decode(rollout.token_ids[part]) for part in (rollout.sampled, ~rollout.sampled))
        assert "<tool_call>" in own and "The sum is " in given and own.endswith(f"{rollout.reward:g}<|im_end|>")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(*(load_file(path / "model.safetensors")[name] for path in (caller, folder.base)))
