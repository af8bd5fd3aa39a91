import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat, check_renderer
from prime_rl.models.folder import max_positions, model_folder, require_positions
from prime_rl.models.tokenizer import load_tokenizer, save_tokenizer
from tests.chat_cases import GEMMA_TEMPLATE, hub_copy, with_tokens
from tests.conftest import SMOLLM2

QUESTION = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {}}}]


def chat_of(folder, renderer="default"):
    return Chat(ModelConfig(name=str(folder)), RendererConfig(name=renderer))


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_every_step_of_tokenizer_json_is_kept(trust_remote_code):
    tokenizer = load_tokenizer(ModelConfig(name=SMOLLM2, trust_remote_code=trust_remote_code))
    assert tokenizer.encode("Steps:\n\n 1. add") == [21831, 42, 8866, 33, 30, 803]


@pytest.mark.parametrize("load", [lambda name: load_tokenizer(ModelConfig(name=name)), AutoTokenizer.from_pretrained])
def test_a_saved_tokenizer_is_the_models_own_files(load, tmp_path):
    source = model_folder(SMOLLM2)
    save_tokenizer(load(str(source)), tmp_path)
    names = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        name: (source / name).read_bytes() for name in names
    }


def test_the_default_prompt_is_the_templates_even_if_the_tokenizer_was_left_truncating():
    chat, messages = chat_of(SMOLLM2), [{"role": "user", "content": "Café 12345,  naïve 🙂\n\n 1. end<|im_end|>"}]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.render(messages) == expected
    chat.tokenizer.backend_tokenizer.enable_truncation(4)
    assert chat.render(messages) == expected


def test_a_tokenizer_that_was_changed_in_memory_is_saved_as_it_is(tiny_model, tmp_path):
    tokenizer = load_tokenizer(ModelConfig(name=str(tiny_model)))
    tokenizer.chat_template = GEMMA_TEMPLATE
    save_tokenizer(tokenizer, tmp_path)
    assert load_tokenizer(ModelConfig(name=str(tmp_path))).chat_template == GEMMA_TEMPLATE


def test_an_end_token_that_only_the_tokenizers_class_names(tmp_path):
    source = model_folder("distilbert/distilgpt2")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="no chat template"):
        chat_of(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    chat = chat_of(tmp_path)
    assert (chat.stop_token_ids, chat.render(QUESTION), len(chat.tokenizer)) == ([50256], [5303, 50256], 50257)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_an_end_token_that_only_a_config_names_ends_a_reply_and_is_not_its_text(file, tmp_path):
    tokenizer = with_tokens(tmp_path, ["<|eot|>"])
    end = tokenizer.convert_tokens_to_ids("<|eot|>")
    (tmp_path / file).write_text(json.dumps({"eos_token_id": [end, 50256]}))
    chat = chat_of(tmp_path)
    assert chat.stop_token_ids == [tokenizer.eos_token_id, end]
    for last in chat.stop_token_ids:
        assert chat.parse([*tokenizer.encode("42"), last], chat.render(QUESTION), None).content == "42"


def test_the_token_that_closes_a_turn_in_the_template_is_an_end_token(tmp_path):
    tokenizer = with_tokens(tmp_path, ["<start_of_turn>", "<end_of_turn>"], GEMMA_TEMPLATE)
    assert tokenizer.convert_ids_to_tokens(chat_of(tmp_path).stop_token_ids) == ["<|end|>", "<end_of_turn>"]


def test_auto_follows_the_model_in_the_hubs_cache_and_reads_its_tool_calls(tiny_model, tmp_path):
    folder = hub_copy(tiny_model, tmp_path, "qwen/qwen3-0.6b")
    chat = chat_of(folder, "auto")
    assert (chat.name, chat_of(tiny_model, "auto").name) == ("qwen3", "default")
    chat.require_tools()
    prompt = chat.render(QUESTION, TOOLS)
    reply = chat.tokenizer.encode('<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>')
    assert [(call.name, call.arguments) for call in chat.parse(reply, prompt, TOOLS).tool_calls] == [("add", {"a": 1})]
    result = [{"role": "tool", "content": "2"}]
    bridged = chat.bridge(prompt, reply, result, TOOLS)
    assert bridged[: len(prompt + reply)] == prompt + reply
    assert "<tool_response>\n2\n</tool_response>" in chat.tokenizer.decode(bridged)
    assert chat_of(folder).bridge(prompt, reply, result, None) is None


def test_a_renderer_that_cannot_serve_is_refused_with_the_choices(tiny_model):
    with pytest.raises(UserError, match=r"has tools.*llama-3.*qwen3"):
        chat_of(tiny_model).require_tools()
    with pytest.raises(UserError, match=r"'qwen3' doesn't suit"):
        chat_of(tiny_model, "qwen3")
    with pytest.raises(UserError, match=r"no renderer 'qwen'.*default, auto.*qwen3"):
        check_renderer(RendererConfig(name="qwen"))


def test_the_check_needs_no_transformers_and_a_chat_no_torch():
    program = f"""
import sys
from prime_rl.models.chat import Chat, ModelConfig, RendererConfig, check_renderer
check_renderer(RendererConfig(name="qwen3"))
assert "transformers" not in sys.modules
Chat(ModelConfig(name={str(model_folder(SMOLLM2))!r}), RendererConfig(name="auto")).render({QUESTION})
assert not sys.modules.keys() & {{"torch", "verifiers"}}
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


LIMIT = {"max_position_embeddings": 100}


@pytest.mark.parametrize(
    ("config", "positions"),
    [
        ({"n_positions": 100}, 100),
        ({"text_config": LIMIT, "vision_config": {"max_position_embeddings": 7}}, 100),
        (LIMIT | {"rope_scaling": None}, 100),
        (LIMIT | {"rope_scaling": {"type": "linear", "factor": 4.0}}, 400),
        (LIMIT | {"rope_parameters": {"full": {"rope_type": "dynamic", "factor": 2}, "sliding": {}}}, 200),
        (LIMIT | {"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 80}}, 320),
        (LIMIT | {"rope_scaling": {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8}}, 100),
        (LIMIT | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}, 100),
        ({"model_type": "mamba"}, None),
    ],
)
def test_seq_len_may_reach_the_models_positions_and_no_further(config, positions, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert max_positions(tmp_path) == positions
    require_positions(tmp_path, positions or 10**9)
    if positions:
        with pytest.raises(UserError, match=f"Set `seq_len` to {positions} or less"):
            require_positions(tmp_path, positions + 1)


def test_options_reach_the_template_and_the_parsers(tmp_path):
    with_tokens(tmp_path, ["<tool_call>", "</tool_call>"])
    tokenizer = load_tokenizer(ModelConfig(name=str(tmp_path)))
    with pytest.raises(UserError, match="never reads `enable_thinking`"):
        Chat(tokenizer, RendererConfig(enable_thinking=False))
    tokenizer.chat_template += "{{ 'quick' if enable_thinking is false else 'slow' }}"
    chat = Chat(tokenizer, RendererConfig(enable_thinking=False, reasoning_parser="think", tool_parser="qwen3"))
    assert all(tokenizer.decode(chat.render(QUESTION, tools)).endswith("quick") for tools in (None, TOOLS))
    with pytest.raises(UserError, match=r"has tools.* would leave out"):
        chat.require_tools()
    reply = '<think>hm</think>so<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    parsed = chat.parse(tokenizer.encode(reply, add_special_tokens=False))
    assert (parsed.reasoning_content, parsed.content, parsed.tool_calls[0].name) == ("hm", "so", "add")
