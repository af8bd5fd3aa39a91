import json
import shutil
from itertools import cycle

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.tokenizer import load_tokenizer
from tests.chat_cases import GEMMA_TEMPLATE, examples_of, hub_copy, with_tokens
from tests.conftest import SMOLLM2
from tests.sft_cases import fine_tune
from tests.trainer_cases import chat, plain_model

pytestmark = pytest.mark.slow

CHATS = [chat("abc", "cba"), chat("abd", "dba", "xy", "yx")]


def run(*arguments, **settings):
    return fine_tune(*arguments, **{"batch_size": 2, **settings})


def test_the_loss_is_the_cross_entropy_of_the_assistants_tokens(tiny_model, tmp_path):
    model, tokenizer = plain_model(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    losses = []
    for messages in CHATS:
        ids, labels = [], []
        for message in messages:
            role, *content = tokenizer.encode(f"<|{message['role']}|>{message['content']}<|end|>")
            ids += [role, *content]
            labels += [-100, *(content if message["role"] == "assistant" else [-100] * len(content))]
        labels = torch.tensor(labels[1:])
        logits = model(torch.tensor([ids])).logits[0, :-1]
        losses.append(cross_entropy(logits, labels, reduction="none")[labels >= 0])
    loss = torch.cat(losses).mean()
    loss.backward()
    (row,) = run(tiny_model, tmp_path / "out", iter(CHATS), max_steps=1)
    assert row["loss/mean"] == pytest.approx(loss.item(), rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert row["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_a_conversation_longer_than_the_budget_is_computed_once(tiny_model, tmp_path):
    messages, computed = chat(*["ab", "cde"] * 20), []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            computed.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        run(
            tiny_model,
            tmp_path / "out",
            iter([messages]),
            seq_len=256,
            max_steps=1,
            batch_size=1,
            micro_batch_tokens=24,
        )
    assert computed == [len(AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(messages)["input_ids"]) - 1]


def test_plain_transformers_loads_the_result_and_gives_the_answer(tiny_model, tmp_path):
    run(tiny_model, tmp_path / "out", cycle(CHATS), dtype="bfloat16", max_steps=40, optim={"lr": 3e-3})
    model, tokenizer = plain_model(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(CHATS[0][:-1], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == "cba<|end|>"


def test_conversations_that_are_too_long_are_counted_and_left_out(tiny_model, tmp_path):
    long = chat("a", "b", "c", "d" * 32)
    (row,) = run(tiny_model, tmp_path / "out", iter([long, CHATS[0], long, CHATS[1]]), max_steps=1)
    (without,) = run(tiny_model, tmp_path / "out", iter(CHATS), max_steps=1)
    assert (row["data/too_long"], row["loss/mean"]) == (2, without["loss/mean"])


@pytest.mark.parametrize(
    ("conversations", "message"),
    [
        (cycle([chat("a" * 40, "b")]), "longer than `seq_len`"),
        (iter(CHATS), "ran out"),
        (iter([chat("a")]), "no answer"),
    ],
)
def test_unusable_data_is_named_and_nothing_is_written(conversations, message, tiny_model, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tiny_model, tmp_path / "out", conversations, max_steps=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("answer", ["cba", "\n\n cba"])
def test_a_real_template_gives_the_servers_prompt_and_an_answer_up_to_its_end_token(answer):
    tokenizer, messages = AutoTokenizer.from_pretrained(SMOLLM2), chat("abc", answer)
    (example,) = examples_of(iter([messages]), tokenizer, 128).take(1)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert example.token_ids[: example.prompt_length].tolist() == prompt
    assert tokenizer.decode(example.answer) == answer + "<|im_end|>"


def test_an_answer_is_split_as_the_models_own_tokenizer_splits_it():
    tokenizer = load_tokenizer(ModelConfig(name=SMOLLM2))
    (example,) = examples_of(iter([chat("abc", "Steps:\n\n 1. add")]), tokenizer, 128).take(1)
    assert example.answer.tolist() == [21831, 42, 8866, 33, 30, 803, 2]


@pytest.mark.parametrize("last", ["", "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"])
@pytest.mark.parametrize("answer", ["cba", "a<end_of_turn>b"])
def test_the_target_ends_at_the_turns_end_token(answer, last, tmp_path):
    tokenizer = with_tokens(tmp_path, ["<start_of_turn>", "<end_of_turn>"], GEMMA_TEMPLATE + last)
    (example,) = examples_of(iter([chat("abc", answer)]), tokenizer, 128).take(1)
    assert tokenizer.decode(example.answer) == answer + "<end_of_turn>"


def test_a_message_that_the_template_would_drop_is_refused(tmp_path):
    template = GEMMA_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    tokenizer = with_tokens(tmp_path, ["<start_of_turn>", "<end_of_turn>"], template)
    examples = examples_of(iter([CHATS[0][1:], CHATS[0]]), tokenizer, 128)
    examples.take(1)
    with pytest.raises(UserError, match=r"Go.*message 1: .*leave out this system message"):
        examples.take(1)


def test_a_seq_len_above_the_models_positions_is_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"`seq_len` is 8193.*8192 positions"):
        run(tiny_model, tmp_path / "out", iter(CHATS), seq_len=8193, max_steps=1)


@pytest.mark.parametrize(("renderer", "end"), [("default", "<end_of_turn>"), ("qwen3", "<|im_end|>")])
@pytest.mark.parametrize("has_settings", [True, False])
def test_the_export_of_a_base_model_stops_at_the_end_token_that_it_learned(
    has_settings, renderer, end, tiny_model, tmp_path
):
    source = hub_copy(tiny_model, tmp_path, "a/base")
    if renderer == "default":
        with_tokens(source, ["<start_of_turn>", end], GEMMA_TEMPLATE)
    if not has_settings:
        (source / "generation_config.json").unlink()
    settings = {"max_steps": 30, "batch_size": 1, "optim": {"lr": 3e-3}, "renderer": {"name": renderer}}
    run(source, tmp_path / "out", cycle(CHATS[:1]), seq_len=64, **settings)
    trained = Chat(ModelConfig(name=str(source)), RendererConfig(name=renderer))
    prompt = trained.render(CHATS[0][:-1])
    output = plain_model(tmp_path / "out").generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert trained.decode(output).endswith(f"cba{end}")


def test_an_export_keeps_the_models_own_files_and_renders_as_it_was_trained(tiny_model, tmp_path):
    source, auto = hub_copy(tiny_model, tmp_path, "Qwen/Qwen3-0.6B"), RendererConfig(name="auto")
    ends = [5, *Chat(ModelConfig(name=str(source)), auto).stop_token_ids]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "temperature": 0.6}))
    own = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
    files = [(source / name).read_bytes() for name in own]
    (example,) = examples_of(iter(CHATS), load_tokenizer(ModelConfig(name=str(source))), 64, auto).take(1)
    for output in (tmp_path / "once", tmp_path / "twice"):
        (row,) = run(source, output, iter(CHATS), seq_len=64, max_steps=1, batch_size=1, renderer=auto)
        with torch.no_grad():
            logits = plain_model(source)(torch.tensor(example.token_ids[None])).logits[
                0, example.prompt_length - 1 : -1
            ]
        assert row["loss/mean"] == pytest.approx(cross_entropy(logits, torch.tensor(example.answer)).item(), rel=1e-5)
        shutil.rmtree(source)
        source = output
        assert [(output / name).read_bytes() for name in own] == files
        in_rl = Chat(ModelConfig(name=str(output)), auto)
        assert in_rl.name == "qwen3"
        assert in_rl.render(CHATS[0][:-1]) == example.token_ids[: example.prompt_length].tolist()
    assert in_rl.tokenizer.decode(example.answer) == "<think>\n\n</think>\n\ncba<|im_end|>"
