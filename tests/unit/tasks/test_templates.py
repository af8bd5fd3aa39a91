"""Each shape of row against each family of chat template, in `sft` and in RL."""

import csv
import json

import pytest
from pyarrow import Table, parquet

from prime_rl.configs.data import TableConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig, LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.orchestrator.workers.rendering import Renderer
from prime_rl.tasks.conversations import Conversation, load_conversations
from prime_rl.tasks.demonstrations import validation_set
from prime_rl.tasks.table_taskset import TableTaskset, TableTasksetConfig
from prime_rl.tasks.tables import load_table
from prime_rl.trainer.demonstrations import Turns, check_demonstrations
from tests.chat_templates import FAMILIES, save_family


def tool(name, parameter, kind):
    schema = {"type": "object", "properties": {parameter: {"type": kind}}}
    return {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": schema}}


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def calls(*functions, content=None):
    return said("assistant", content, tool_calls=[{"type": "function", "function": each} for each in functions])


TIDE, DOUBLE = tool("tide", "port", "string"), tool("double", "n", "integer")
BREST, TWO = {"name": "tide", "arguments": {"port": "Брест"}}, {"name": "double", "arguments": {"n": 2}}
ASK, LOW = said("user", "Tide?"), said("assistant", "Low.")
HELLO = {"prompt": "Hi.", "completion": "Hello."}

# What each family learns for the answer "Low.", for the same after the reasoning "Moon.", and for the call.
ANSWER = {
    "plain": "Low.<|im_end|>",
    "llama": "Low.<|eot|>",
    "gpt-oss": "<|channel|>final<|message|>Low.<|return|>",
    "r1": "\n</think>\n\nLow.<|eos|>",
    "qwen": "\n</think>\n\nLow.<|im_end|>",
}
REASONED = {
    "gpt-oss": f"<|channel|>analysis<|message|>Moon.<|end|><|start|>assistant{ANSWER['gpt-oss']}",
    "r1": f"Moon.{ANSWER['r1']}",
    "qwen": f"Moon.{ANSWER['qwen']}",
}
CALLED = {
    "llama": '{"name": "tide", "parameters": {"port": "Брест"}}<|eom|>',
    "gpt-oss": ' to=tide<|channel|>commentary<|message|>{"port": "Брест"}<|call|>',
    "r1": '\n</think>\n\n<|Call|>tide {"port": "Брест"}<|eos|>',
    "qwen": "\n</think>\n\n<tool_call><function=tide><parameter=port>Брест</parameter></function>"
    "</tool_call><|im_end|>",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: ModelConfig(name=save_family(name, tmp_path_factory.mktemp(name))) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def write(*rows):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return "rows.jsonl"


@pytest.fixture
def sft(models):
    def turns_of(family, *rows, renderer=None, **data):
        """The prompt and the learned text of each turn."""
        config = DemonstrationsConfig(**{"path": write(*rows)} if rows else {}, **data)
        renderer, tokenizer = RendererConfig(**renderer or {}), load_tokenizer(models[family])
        check_demonstrations(config, renderer, 4096, models[family])
        turns = Turns(tokenizer, renderer, LossMaskConfig())
        examples = [example for each in validation_set(config, 0) for example in turns.of(each)]
        return [(tokenizer.decode(e.token_ids[: e.prompt_length]), tokenizer.decode(e.targets)) for e in examples]

    return turns_of


@pytest.fixture
def rl(models):
    def prompts_of(family, *rows, renderer=None, **data):
        table = TableConfig(**{"path": write(*rows)} if rows else {}, eval_fraction=0, **data)
        renderer = Renderer(RendererConfig(**renderer or {}), models[family])
        tasks = TableTaskset(TableTasksetConfig(data=table, rewards=[])).load()
        return [renderer.tokenizer.decode(renderer.first_prompt(task)) for task in tasks]

    return prompts_of


@pytest.fixture
def refusal(models):
    def of(family, row, seq_len=4096, **renderer):
        """Why the check refuses the row, after one that is fine."""
        with pytest.raises(UserError, match=r"^rows\.jsonl, line 2") as error:
            data = DemonstrationsConfig(path=write(HELLO, row))
            check_demonstrations(data, RendererConfig(**renderer), seq_len, models[family])
        return str(error.value)

    return of


def learned(turns):
    return [text for _, text in turns]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"system": "Be brief.", "prompt": "Tide?\n\nBrest", "completion": "Low."}, {}),
        ({"prompt": [said("system", "Be brief."), said("user", "Tide?\n\nBrest")], "completion": [LOW]}, {}),
        ({"System prompt": "Be brief.", "prompt": "Tide?\n\nBrest", "completion": "Low.", "tools": "[]"}, {}),
        ({"system": " ", "prompt": "Tide?\n\nBrest", "completion": "Low."}, {"system_prompt": "Be brief."}),
        ({"system": "Be brief.", "instruction": "Tide?", "input": "Brest", "output": "Low."}, {"system_prompt": "No."}),
        ({"system": "Be brief.", "instruction": "Tide?\n\nBrest", "input": "", "output": "Low."}, {}),
        ({"system": "Be brief.", "instruction": "Tide?", "context": "Brest", "response": "Low."}, {}),
    ],
)
def test_a_row_has_the_templates_own_prompt_in_sft_and_in_rl(row, data, family, sft, rl, models):
    messages = [said("system", "Be brief."), said("user", "Tide?\n\nBrest")]
    prompt = load_tokenizer(models[family]).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert sft(family, row, **data) == [(prompt, ANSWER[family])]
    assert rl(family, row, **data) == [prompt]


def test_alpacas_input_and_history_are_kept_with_the_column_keys_set_unless_they_are_ignored(sft, rl):
    row = {"Instruction": "Tide?", "Input": "Brest", "Output": "Low.", "history": [["Hi.", "Hello."]]}
    chat = {"messages": [said("user", "Hi."), said("assistant", "Hello."), said("user", "Tide?\n\nBrest"), LOW]}
    turns = sft("plain", row, prompt_column="instruction", completion_column="output")
    assert turns == sft("plain", chat) and rl("plain", row, prompt_column="instruction") == [turns[-1][0]]
    alone = rl("plain", row | {"system": "metric"}, ignore_columns=["input", "History", "system"])
    assert alone == rl("plain", {"prompt": "Tide?"})


@pytest.mark.parametrize(
    "call",
    [
        calls(BREST),
        calls(BREST | {"arguments": json.dumps(BREST["arguments"], separators=(",", ":"))}, content=""),
        {"role": "assistant", "tool_calls": [BREST]},
        {"role": "assistant", "tool_calls": json.dumps([BREST])},
        {"role": "assistant", "content": None, "function_call": BREST},
        {"from": "function_call", "value": json.dumps(BREST)},
        said("tool_call", json.dumps([BREST])),
    ],
)
def test_a_call_is_learned_or_its_row_is_refused(call, family, sft, refusal):
    row = {"messages": [ASK, call, {"from": "observation", "value": "0.4 m"}, LOW | {"tool_calls": []}]}
    if family == "plain":
        assert "message 2: the renderer `default` would leave out its tool call" in refusal(family, row)
        return
    turns = sft(family, row)
    assert learned(turns) == [CALLED[family], ANSWER[family]]
    assert "Брест" in turns[1][0] and "0.4 m" in turns[1][0]


@pytest.mark.parametrize("tools", [{"tools": [TIDE]}, {"tools": json.dumps([TIDE])}, {"functions": [TIDE["function"]]}])
def test_tools_reach_the_prompt_of_both_or_are_refused_by_both(tools, family, sft, rl, refusal, models):
    row = {"prompt": "Tide?", "completion": "Low.", **tools}
    if family in ("plain", "r1"):
        assert "would leave out the tools" in refusal(family, row)
        with pytest.raises(UserError, match=r"line 2: .* would leave out the tools"):
            rl(family, HELLO, row)
        return
    prompt = load_tokenizer(models[family]).apply_chat_template(
        [ASK], [TIDE], add_generation_prompt=True, tokenize=False
    )
    assert sft(family, row) == [(prompt, ANSWER[family])] and rl(family, row) == [prompt]


@pytest.mark.parametrize("family", CALLED)
def test_a_prompt_with_a_call_and_its_result_is_the_same_in_both(family, sft, rl):
    row = {"prompt": [ASK, calls(BREST), said("tool", "0.4 m")], "completion": "Low."}
    assert rl(family, row) == [sft(family, row)[-1][0]]


@pytest.mark.parametrize(
    ("family", "message", "complaint"),
    [
        ("llama", calls(BREST, content="Wait."), "message 2: .* leave out the text beside its tool call"),
        ("llama", calls(BREST, TWO), "refuses it: One call at a time"),
        ("gpt-oss", calls(BREST, TWO), "message 2: .* leave out its tool call number 2"),
        ("gpt-oss", said("assistant", "<|channel|>final"), "refuses it: A message has a channel"),
        ("r1", calls(BREST, content="Wait."), "message 2: .* leave out the text beside its tool call"),
        ("r1", said("developer", "Be brief."), "message 2: .* leave out this developer message"),
    ],
)
def test_a_part_that_one_template_cannot_write_is_refused_by_both(family, message, complaint, sft, rl):
    row = {"prompt": [ASK, message, said("tool", "0.4 m"), LOW, ASK], "completion": "Low."}
    fine = {"prompt": [ASK, LOW, said("tool", "0.4 m"), LOW, ASK], "completion": "Low."}
    for command in (sft, rl):
        with pytest.raises(UserError, match=f"line 2.*{complaint}"):
            command(family, fine, row)
    assert sft("qwen", row)[-1][0] == rl("qwen", row)[0]


def test_an_answer_that_does_not_follow_the_templates_prompt_is_refused():
    with open(save_family("plain", "odd") + "/chat_template.jinja", "a") as file:
        file.write("{% if add_generation_prompt %}Sure:{% endif %}")
    with pytest.raises(UserError, match=r"line 1: .* does not write the answer after its own prompt"):
        check_demonstrations(DemonstrationsConfig(path=write(HELLO)), RendererConfig(), 64, ModelConfig(name="odd"))


@pytest.mark.parametrize(("named", "end"), [([], "<|im_end|>"), (["<|im_start|>"], "<|im_start|>")])
def test_an_answer_ends_though_its_template_writes_no_end_token(named, end, tmp_path):
    model = ModelConfig(name=save_family("plain", tmp_path))
    (tmp_path / "chat_template.jinja").write_text(FAMILIES["plain"][0].replace("<|im_end|>{{ '\\n' }}", ""))
    tokenizer = load_tokenizer(model)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(named)})
    )
    (turn,) = Turns(tokenizer, RendererConfig(), LossMaskConfig()).of([ASK, LOW])
    assert tokenizer.decode(turn.token_ids) == f"<|im_start|>user\nTide?<|im_start|>assistant\nLow.{end}"


def test_a_template_that_forgets_the_history_is_refused():
    forgetful = save_family("plain", "forgetful")
    with open("forgetful/chat_template.jinja", "w") as file:
        file.write(FAMILIES["plain"][0].replace("in messages", "in messages[-5 if add_generation_prompt else -6:]"))
    data = DemonstrationsConfig(path=write({"messages": [ASK, LOW] * 3}, {"messages": [ASK, LOW] * 4}))
    with pytest.raises(UserError, match=r"line 2, message 1: .* leave out this user message"):
        check_demonstrations(data, RendererConfig(), 4096, ModelConfig(name=forgetful))


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_field_of_reasoning_is_learned_or_refused(key, family, sft, rl, refusal):
    row = {"prompt": [ASK, LOW | {key: "Moon."}, ASK], "completion": [LOW | {key: "Moon."}]}
    if family not in REASONED:
        assert "message 2: the renderer `default` would leave out its reasoning" in refusal(family, row)
        return
    turns = sft(family, row)
    assert learned(turns) == [REASONED[family]] * 2
    assert rl(family, row) == [turns[1][0]] and "Moon." not in turns[1][0]


@pytest.mark.parametrize("family", REASONED)
def test_an_answer_follows_a_call_whose_reasoning_only_the_prompt_keeps(family, sft, rl):
    call = calls(BREST) | {"reasoning_content": "Look it up."}
    row = {"prompt": [ASK, call, said("tool", "0.4 m")], "completion": [LOW | {"reasoning_content": "Moon."}]}
    (_, first), (prompt, second) = sft(family, row)
    assert "Look it up." in first and "Брест" in first and second == REASONED[family]
    assert rl(family, row) == [prompt] and ("Look it up." in prompt) == (family != "r1")


def test_a_result_is_named_after_its_call_with_or_without_ids():
    plain, results = calls(BREST, TWO), [said("tool", "0.4 m"), said("tool", "4")]
    with_ids = plain | {"tool_calls": [call | {"id": f"c{n}"} for n, call in enumerate(plain["tool_calls"])]}
    swapped = [results[1] | {"tool_call_id": "c1"}, results[0] | {"tool_call_id": "c0"}]
    assert [each["name"] for each in Conversation([ASK, plain, *results])[2:]] == ["tide", "double"]
    assert [each["name"] for each in Conversation([ASK, with_ids, *swapped])[2:]] == ["double", "tide"]
    parts = [said("assistant", "Wait."), *(said("tool_call", json.dumps(each)) for each in (BREST, TWO))]
    assert Conversation([ASK, *parts]) == [ASK, calls(BREST, TWO, content="Wait.")]


def test_reasoning_in_the_text_is_learned_where_the_template_has_it(family, sft, rl):
    text = "<think>\nMoon.\n</think>\n\nLow."
    row = {"prompt": [ASK, said("assistant", text), ASK], "completion": text}
    turns = sft(family, row)
    assert learned(turns) == [REASONED.get(family, ANSWER[family].replace("Low.", text))] * 2
    assert rl(family, row) == [turns[1][0]]


@pytest.mark.parametrize("family", ["r1", "qwen"])
def test_reasoning_may_lack_the_tag_that_the_prompt_opens_and_must_close_once(family, sft, refusal):
    assert learned(sft(family, HELLO | {"completion": "Moon.\n</think>\n\nLow."})) == [REASONED[family]]
    assert "never closes it" in refusal(family, HELLO | {"completion": "<think>Moon."})
    if family == "r1":
        assert "around its think tags" in refusal(family, HELLO | {"completion": "<think>a</think>b</think>c"})


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_an_answer_of_weight_zero_is_context_and_is_not_learned(flag, family, sft):
    row = {"messages": [ASK, said("assistant", "High.", **flag), said("user", "No."), LOW | {"weight": 1}]}
    ((prompt, text),) = sft(family, row)
    assert "High." in prompt and text == ANSWER[family]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"messages": [ASK, LOW | {"weight": 0.5}]}, "`weight` must be 0 or 1"),
        ({"messages": [ASK, LOW | {"weight": 0}]}, "nothing to learn"),
        ({"messages": [ASK, said("function_call", "tide(Brest)")]}, "a tool call must be JSON"),
        ({"messages": [ASK, calls({"name": "tide", "args": {"port": "Brest"}})]}, "this one has `args`"),
        ({"messages": [said("system", "One."), ASK, LOW], "system": "Two."}, "another in the column `system`"),
        (HELLO | {"tools": "hammer"}, "add it to `data.ignore_columns`"),
        (HELLO | {"tools": ["tide"]}, "a tool must be a function"),
        (HELLO | {"chat_template_kwargs": {"tokenize": True}}, "not a variable that can be set"),
        (HELLO | {"prompt": "a" * 4_000_000}, "4,000,0.. characters, and the limit .* is 4,000,000"),
    ],
)
def test_a_row_that_cannot_be_followed_is_refused(row, complaint, sft):
    with pytest.raises(UserError, match=f"line 2.*{complaint}"):
        sft("qwen", HELLO, row)


def test_a_rows_variables_reach_the_prompt_of_both_or_are_refused(family, sft, rl, refusal):
    variables = {"reasoning_effort": "high"} if family == "gpt-oss" else {"enable_thinking": False}
    row = {"prompt": "Tide?", "completion": "Low.", "chat_template_kwargs": variables | {"xml_tools": []}}
    if family not in ("gpt-oss", "qwen"):
        assert "never reads `enable_thinking`" in refusal(family, row)
        return
    (own, text), (usual, _) = sft(family, row, HELLO | {"prompt": "Tide?"})
    assert rl(family, row, {"prompt": "Tide?"}) == [own, usual]
    if family == "qwen":
        assert (own, text) == (usual + "\n</think>\n\n", "Low.<|im_end|>")
        assert "turns reasoning off" in refusal(family, row | {"completion": "<think>Moon.</think>Low."})
    else:
        assert own == usual.replace("medium", "high") != usual


def test_a_named_renderer_takes_the_same_shapes(sft, rl, refusal):
    qwen3, off = {"name": "qwen3"}, {"chat_template_kwargs": {"enable_thinking": False}}
    row = {"prompt": "Tide?", "completion": [said("function_call", json.dumps(BREST))], "tools": [TIDE], **off}
    ((prompt, text),) = sft("qwen", row, renderer=qwen3)
    assert (
        rl("qwen", row, renderer=qwen3) == [prompt] and prompt.endswith("</think>\n\n") and "Gives the tide." in prompt
    )
    assert text == f"<tool_call>\n{json.dumps(BREST, ensure_ascii=False)}\n</tool_call><|im_end|>"
    assert "no such option" in refusal("qwen", HELLO | {"chat_template_kwargs": {"effort": 1}}, **qwen3)


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "qwen"])
def test_every_format_gives_the_tokens_of_json_lines(family, sft, rl):
    import datasets

    rows = [
        {"prompt": [ASK], "completion": [calls(BREST)], "tools": [TIDE]},
        {"prompt": [ASK, calls(TWO), said("tool", "4")], "completion": [LOW], "tools": [DOUBLE]},
    ]
    expected, prompts, table = sft(family, *rows), rl(family, *rows), Table.from_pylist(rows)
    parquet.write_table(table, "rows.parquet")
    datasets.Dataset(table).save_to_disk("saved")
    datasets.DatasetDict(train=datasets.Dataset(table)).save_to_disk("splits")
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    origins = [{"path": path} for path in ("rows.parquet", "rows.csv", write(*table.to_pylist()))]
    for origin in (*origins, {"dataset": "saved"}, {"dataset": "splits"}):
        assert sft(family, **origin) == expected and rl(family, **origin) == prompts


def test_a_null_that_was_written_is_kept(sft):
    row = {"messages": [ASK, calls({"name": "tide", "arguments": {"port": None}})], "tools": [TIDE]}
    assert '{"port": null}' in learned(sft("llama", row))[0]


def test_a_saved_folder_has_splits_and_slices():
    import datasets

    parts = {
        name: datasets.Dataset.from_dict({"prompt": [f"{name} {n}" for n in range(4)]}) for name in ("train", "test")
    }
    datasets.DatasetDict(parts).save_to_disk("saved")
    table = load_table(TableConfig(dataset="saved", dataset_split="train[:1]+test[50%:]", eval_fraction=0))
    assert [each.prompt for each in table.train] == ["train 0", "test 2", "test 3"]
    with pytest.raises(UserError, match='Unknown split "dev"'):
        load_table(TableConfig(dataset="saved", dataset_split="dev"))
    with pytest.raises(UserError, match=r"is a folder.*Set `dataset`"):
        load_conversations(TableConfig(path="saved"))


@pytest.mark.parametrize("prompts", [True, False])
def test_text_with_the_templates_markers_is_refused_or_sent_as_it_is(prompts, family, sft, rl, refusal, models):
    tokenizer = load_tokenizer(models[family])
    text = tokenizer.apply_chat_template([ASK], add_generation_prompt=prompts, tokenize=False)
    row, raw = {"prompt": text, "completion": "Low."}, {"name": "raw"}
    assert '"raw" to send each text as it is' in refusal(family, row)
    with pytest.raises(UserError, match=r"line 1: .* already has the chat template's marker"):
        rl(family, row)
    assert rl(family, row, renderer=raw) == [text]
    for completion in ("Low.", f"Low.{tokenizer.eos_token}\n"):
        assert sft(family, row | {"completion": completion}, renderer=raw) == [(text, f"Low.{tokenizer.eos_token}")]
    assert "leave out this system message" in refusal(family, row | {"system": "Be brief."}, **raw)


def test_a_prompt_may_mention_a_marker(rl):
    assert "is <|im_end|> for?" in rl("plain", {"prompt": "What is <|im_end|> for?"})[0]


def test_data_of_which_nothing_fits_is_refused_and_with_no_model_it_is_only_read(models):
    data = DemonstrationsConfig(path=write(HELLO))
    with pytest.raises(UserError, match=r"Every conversation of rows\.jsonl is longer than `seq_len` = 8"):
        check_demonstrations(data, RendererConfig(), 8, models["plain"])
    write(HELLO, {"completion": "Low."})
    with pytest.raises(UserError, match="line 2: there is no column 'prompt'"):
        check_demonstrations(data, RendererConfig(), 8, None)


def test_data_of_which_most_would_be_left_out_is_refused(models):
    short, long = ({"prompt": "Tide?", "completion": "Low. " * count} for count in (1, 50))
    check_demonstrations(DemonstrationsConfig(path=write(short, long)), RendererConfig(), 64, models["plain"])
    with pytest.raises(UserError, match=r"2 of 3 measured conversations of rows\.jsonl are longer than `seq_len` = 64"):
        check_demonstrations(DemonstrationsConfig(path=write(short, long, long)), RendererConfig(), 64, models["plain"])
