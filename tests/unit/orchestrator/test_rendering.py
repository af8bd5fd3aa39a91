"""What a harness, a reward and a transcript get of a reply."""

from types import SimpleNamespace

import numpy as np
import pytest
import verifiers.v1 as vf
from verifiers.v1.dialects import ChatDialect

from prime_rl.configs.renderer import VLLM_NAMES, RendererConfig
from prime_rl.configs.sft import LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.workers.rendering import MessageLog, Renderer, opening_of
from prime_rl.rollouts.episodes import Completion
from prime_rl.tasks.conversations import Conversation as Shown
from prime_rl.trainer.demonstrations import Turns
from tests.chat_cases import with_tokens
from tests.chat_templates import save_family


@pytest.fixture(params=[{"name": "qwen3"}, {"tool_parser": "hermes"}], ids=["qwen3", "default"])
def recorded(request, tmp_path):
    renderer = Renderer(RendererConfig(**request.param), ModelConfig(name=save_family("qwen", tmp_path)))

    def record(reply):
        ids, conversation = np.array(renderer.tokenizer.encode(reply), np.int32), MessageLog()
        completion = Completion(ids, np.zeros(len(ids), np.float32), None, False, 0)
        response, malformed = renderer.response(SimpleNamespace(tools=[]), [0], completion, "policy")
        conversation.add(response.message, malformed)
        return conversation.messages[0]

    return record


@pytest.mark.parametrize("before", ["", "<think>hm</think>"])
@pytest.mark.parametrize("call", ['<tool_call>{"name": tide}</tool_call>', '<tool_call>{"name": "ti', "<tool_call>"])
def test_a_malformed_or_cut_off_call_is_in_the_transcript_as_it_was_written(call, before, recorded):
    assert recorded(before + call)["content"] == call
    assert recorded(f"{before}Wait.{call}")["content"] == f"Wait.\n{call}"


@pytest.mark.parametrize("arguments", ['{"port": "Москва 港"}', r'{"port": "\ud83d"}'])
def test_arguments_stay_as_they_were_written(arguments, recorded):
    message = recorded(f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call><|im_end|>')
    assert message["tool_calls"][0]["function"] == {"name": "tide", "arguments": arguments}
    assert not message["content"]


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def renderer_of(family, folder, **settings):
    return Renderer(RendererConfig(**settings), ModelConfig(name=save_family(family, folder)))


@pytest.mark.parametrize(
    ("family", "settings", "reply", "text", "reasoning", "content"),
    [
        ("r1", {}, "maybe 42", "<think>\nmaybe 42", "maybe 42", ""),
        ("r1", {}, "7?</think>42<|eos|>", "<think>\n7?</think>42", "7?", "42"),
        ("r1", {}, "<think>7?</think>42", "<think>7?</think>42", "7?", "42"),
        ("qwen", {}, "maybe 42", "<think>\nmaybe 42", "maybe 42", ""),
        ("qwen", {}, "7?</think>42<|im_end|>", "<think>\n7?</think>42", "7?", "42"),
        ("qwen", {"enable_thinking": False}, "42<|im_end|>", "42", None, "42"),
        ("qwen", {"name": "qwen3"}, "<think>Maybe 7</think>42<|im_end|>", "<think>Maybe 7</think>42", "Maybe 7", "42"),
        ("plain", {}, "<think>Maybe 7</think>42<|im_end|>", "<think>Maybe 7</think>42", "Maybe 7", "42"),
        ("llama", {}, "42<|eot|>", "42", None, "42"),
        ("gpt-oss", {}, f"{ANALYSIS}maybe 42", "<think>maybe 42", "maybe 42", ""),
        ("gpt-oss", {}, f"{ANALYSIS}7?<|end|><|start|>assistant{FINAL}42<|return|>", "<think>7?</think>42", "7?", "42"),
        ("gpt-oss", {}, f"{FINAL}42<|return|>", "42", None, "42"),
    ],
)
def test_rewards_and_environments_can_tell_reasoning_from_an_answer(
    family, settings, reply, text, reasoning, content, tmp_path
):
    renderer, task = renderer_of(family, tmp_path, **settings), vf.Task(vf.TaskData(prompt="6 * 7?"))
    ids = renderer.tokenizer.encode(reply)
    assert renderer.text(ids, task) == text
    parsed = renderer.chat.parse(ids, renderer.first_prompt(task))
    assert (parsed.reasoning_content, parsed.content) == (reasoning, content)


def test_of_the_special_tokens_rewards_see_only_pairs_of_tags(tmp_path):
    renderer = renderer_of("plain", tmp_path)
    ids = renderer.tokenizer.encode("<|im_start|><tool_call>f</tool_call><|endoftext|><|im_end|>")
    assert renderer.text(ids) == "<tool_call>f</tool_call>"


TOOLS = [{"type": "function", "function": {"description": "Tides.", "name": "tide", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Брест"}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Tide?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "0.4 m", "tool_call_id": "1"},
]


def sent(renderer, messages, tools):
    prompt = ChatDialect().parse_request({"messages": messages}).messages
    return renderer.prompt(SimpleNamespace(prompt=prompt, tail=prompt, previous_renderer_token_ids=lambda: None), tools)


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "qwen"])
def test_a_harness_gets_the_prompt_that_sft_learned_after(family, tmp_path):
    renderer = renderer_of(family, tmp_path, tool_parser="qwen3")
    shown = Shown([*MESSAGES, {"role": "assistant", "content": "Low."}], tools=TOOLS)
    last = Turns(renderer.tokenizer, RendererConfig(), LossMaskConfig()).of(shown)[-1]
    assert sent(renderer, MESSAGES, TOOLS) == last.token_ids[: last.prompt_length].tolist()


@pytest.mark.parametrize("family", ["plain", "r1"])
def test_the_tools_of_a_harness_are_refused_if_the_template_drops_them(family, tmp_path):
    with pytest.raises(UserError, match=r"has tools.*would leave out"):
        sent(renderer_of(family, tmp_path, tool_parser="qwen3"), MESSAGES[:1], TOOLS)


def test_each_of_vllms_names_for_a_tool_parser_is_one_that_vllm_has_and_gives_one_of_ours():
    from renderers.parsers import TOOL_PARSERS
    from vllm.tool_parsers import ToolParserManager

    for name in VLLM_NAMES["tool_parser"]:
        assert name in ToolParserManager.list_registered()
        assert RendererConfig(tool_parser=name).options["tool_parser"] in TOOL_PARSERS


def test_a_tool_parser_whose_tags_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(UserError, match="'deepseek-v3' would never find a call"):
        renderer_of("qwen", tmp_path, tool_parser="deepseek-v3").chat.require_tools()


def test_a_renderer_that_names_a_call_by_its_id_has_tools_and_needs_such_ids(tmp_path):
    marks = "im_user im_assistant im_system im_middle im_end tool_calls_section_begin tool_calls_section_end"
    marks += " tool_call_begin tool_call_argument_begin tool_call_end"
    tokenizer = with_tokens(tmp_path, [f"<|{mark}|>" for mark in marks.split()])
    turns = Turns(tokenizer, kimi := RendererConfig(name="kimi-k2"), LossMaskConfig())
    Renderer(kimi, ModelConfig(name=str(tmp_path))).chat.require_tools()
    call = {"id": "functions.tide:0", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    (turn,) = turns.of([MESSAGES[0], {"role": "assistant", "tool_calls": [call]}])
    assert "tide" in tokenizer.decode(turn.targets)
    with pytest.raises(UserError, match="would leave out its tool call"):
        turns.of([MESSAGES[0], {"role": "assistant", "tool_calls": [call | {"id": "1"}]}])


def test_what_the_policy_wrote_never_stops_the_run_and_what_the_harness_wrote_does(tmp_path):
    wordy = [MESSAGES[0], MESSAGES[1] | {"content": "Wait."}, MESSAGES[2]]
    renderer = renderer_of("llama", tmp_path / "llama", tool_parser="qwen3")
    assert sent(renderer, wordy, TOOLS) == sent(renderer, MESSAGES, TOOLS)
    with pytest.raises(UserError, match=r"request, message 1: .* leave out this system message"):
        sent(renderer_of("plain", tmp_path, name="raw"), [{"role": "system", "content": "Go."}, MESSAGES[0]], None)


def test_an_environments_task_is_too_large_or_has_no_prompt(tmp_path):
    renderer, huge = renderer_of("plain", tmp_path), vf.Task(vf.TaskData(prompt="a" * 5_000_000))
    assert renderer.first_prompt(vf.Task(vf.TaskData())) is None
    with pytest.raises(UserError, match="limit for a prompt or a conversation is 4,000,000"):
        renderer.first_prompt(huge)
    assert opening_of(huge)[0]["content"] == "a" * 1000 + "... (5,000,000 characters)"
