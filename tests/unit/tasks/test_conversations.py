import csv
import json

import pytest

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.tasks.demonstrations import demonstrations
from tests.chat_cases import GEMMA_TEMPLATE, examples_of, hub_copy, with_tokens

TEXTS = ["Go.", "hi", "007"]


def messages(*roles, role="role", content="content"):
    return [{role: name, content: text} for name, text in zip(roles, TEXTS[-len(roles) :], strict=True)]


CHAT = messages("system", "user", "assistant")


def stream(tmp_path, *rows):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return demonstrations(DemonstrationsConfig(conversations=tmp_path / "chats.jsonl"), 0)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"Messages": messages("SYSTEM", "User ", "Assistant")},
        {"messages": messages("system", "human", "model")},
        {"conversations": messages("system", "human", "gpt", role="from", content="value")},
        {"system": "Go.", "conversations": messages("human", "gpt", role="from", content="value")},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in CHAT]},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"system": "Go.", "prompt": "hi", "completion": "007"},
    ],
)
def test_each_usual_form_gives_the_same_conversation(row, tmp_path):
    assert next(stream(tmp_path, row)) == CHAT


@pytest.mark.parametrize("rows", [[["System", "Prompt", "Completion"], TEXTS], [["messages"], [json.dumps(CHAT)]]])
def test_a_table_holds_conversations_too(rows, tmp_path):
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";" if len(rows[0]) > 1 else ",").writerows(rows)
    assert next(demonstrations(DemonstrationsConfig(conversations=tmp_path / "chats.csv"), 0)) == CHAT


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[::-1]}, ": .*end with the assistant's"),
        ({"messages": []}, ": .*must hold a prompt"),
        ({"messages": messages("narrator", "assistant")}, ", message 1: the `role` must be one of.*'narrator'"),
        ({"messages": [CHAT[1], {"role": "assistant", "content": 7}]}, ", message 2: the `content` must be text"),
        ({"messages": [CHAT[1], {"role": "assistant", "content": "cut \ud83d"}]}, r": \\ud83d is half of a character"),
        ({"completion": "a"}, ": there is no column 'prompt'"),
        ({"text": "a"}, ": there is no column 'messages'.*it has text"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line_before_any_is_used(row, message, tmp_path):
    with pytest.raises(UserError, match=f"chats.jsonl, line 2{message}"):
        stream(tmp_path, {"messages": CHAT}, row)


def test_a_role_that_the_template_drops_is_refused_with_its_line(tmp_path):
    tokenizer = with_tokens(tmp_path, [], GEMMA_TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"))
    conversations = stream(tmp_path, {"messages": CHAT}, {"messages": messages("user", "observation", "gpt")})
    with pytest.raises(UserError, match=r"line 2, message 2: .*leave out this tool message"):
        examples_of(conversations, tokenizer, 128).take(2)


def test_tools_and_their_calls_are_rendered_as_in_rl(tiny_model, tmp_path):
    qwen3 = RendererConfig(name="qwen3")
    chat = Chat(ModelConfig(name=str(hub_copy(tiny_model, tmp_path, "a/b"))), qwen3)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    conversations = stream(tmp_path, {"messages": [CHAT[1], call], "tools": tools})
    (example,) = examples_of(conversations, chat.tokenizer, 1024, qwen3).take(1)
    prompt = chat.render([CHAT[1]], tools)
    assert example.token_ids[: example.prompt_length].tolist() == prompt != chat.render([CHAT[1]])
    (parsed,) = chat.parse(example.answer.tolist(), prompt, tools).tool_calls
    assert (parsed.name, parsed.arguments) == ("add", {"a": 1})
