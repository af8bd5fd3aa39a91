"""Which tokens of which conversations a step of `sft` learns."""

import random
from itertools import cycle

import pytest
import torch
from torch.nn.functional import cross_entropy

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig, LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.trainer.demonstrations import ExampleStream, Turns, fake_examples
from tests.conftest import SMOLLM2
from tests.sft_cases import fine_tune
from tests.trainer_cases import chat, plain_model


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(ModelConfig(name=str(tiny_model)))


def stream(tokenizer, conversations, seq_len, **loss_mask):
    turns = Turns(tokenizer, RendererConfig(), LossMaskConfig(**loss_mask))
    return ExampleStream(iter(conversations), turns.of, seq_len, truncates=True)


def learned(tokenizer, examples):
    return [tokenizer.decode(example.targets) for example in examples]


def first_step(model, tmp_path, conversations, **data):
    return fine_tune(model, tmp_path / "out", iter(conversations), seq_len=2048, max_steps=1, data=data)[0]


@pytest.mark.parametrize(
    ("loss_mask", "expected"),
    [
        ({}, ["Yes<|im_end|>", "Fine<|im_end|>", "Done<|im_end|>"]),
        ({"system": True, "assistant": False}, ["Go."]),
        ({"user": True}, ["a question for zYes<|im_end|>", "Fine<|im_end|>", "Done<|im_end|>"]),
        ({"tool": True, "assistant": False}, ["z is a"]),
    ],
)
def test_each_message_of_the_chosen_roles_is_learned_once(loss_mask, expected):
    tokenizer, messages = load_tokenizer(ModelConfig(name=SMOLLM2)), chat("a question for z", "Yes", "", "Fine")
    messages += [{"role": "tool", "content": "z is a"}, {"role": "assistant", "content": "Done"}]
    assert learned(tokenizer, stream(tokenizer, [messages], 128, **loss_mask).take(1)) == expected


def test_data_without_the_chosen_role_is_refused(tokenizer):
    with pytest.raises(UserError, match="no message that `loss_mask` names"):
        stream(tokenizer, cycle([chat("a", "b")]), 32, tool=True, assistant=False).take(1)


def test_rows_are_filled_in_order_and_a_stream_goes_on_from_any_position(tokenizer):
    rng = random.Random(0)
    chats = [chat("a" * rng.randint(1, 28), "b" * rng.randint(1, 9)) for _ in range(60)]
    sequences = [tokenizer.apply_chat_template(messages)["input_ids"] for messages in chats]
    rows = [[]]
    for ids in (whole[:33] for whole in sequences):
        if tokenizer.convert_tokens_to_ids("<|assistant|>") in ids[:-1]:  # or else nothing of its answer is left
            if sum(len(each) - 1 for each in [*rows[-1], ids]) > 64:
                rows.append([])
            rows[-1].append(ids)
    examples = stream(tokenizer, chats, 32)
    for start in range(0, 18, 3):
        resumed = stream(tokenizer, chats, 32)
        resumed.seek(examples.position)
        for each in (examples, resumed):
            taken = [example.token_ids.tolist() for example in each.fill(3, 64)]
            assert taken == [ids for row in rows[start : start + 3] for ids in row]
        assert resumed.position == examples.position
    used = [ids for row in rows[:18] for ids in row]
    assert examples.too_long == examples.taken - len(used) > 0
    assert examples.truncated == sum(ids not in sequences for ids in used) > 0


@pytest.mark.parametrize(("micro_batch_size", "count"), [(1, 2), (2, 3)])
def test_joined_rows_waste_less_room(micro_batch_size, count, tiny_model, tmp_path):
    data = {"seq_len": 20, "batch_size": 2, "micro_batch_size": micro_batch_size}
    assert first_step(tiny_model, tmp_path, cycle([chat("ab", "ba")]), **data)["data/conversations"] == count


def test_the_loss_is_the_mean_over_the_chosen_roles_up_to_the_cut(tiny_model, tokenizer, tmp_path):
    ids = torch.tensor(tokenizer.encode("<|system|>Go.<|end|><|user|>abc<|end|><|assistant|>cbax"))
    chosen = [6, 7, 8, 11, 12, 13, 14]
    assert tokenizer.decode(ids[chosen]) == "abccbax"
    logits = plain_model(tiny_model)(ids[None]).logits[0, [index - 1 for index in chosen]]
    data = {"seq_len": 14, "batch_size": 1, "loss_mask": {"user": True}}
    row = first_step(tiny_model, tmp_path, cycle([chat("abc", "cbaxyz")]), **data)
    assert row["loss/mean"] == pytest.approx(cross_entropy(logits, ids[chosen]).item(), rel=1e-5)
    assert row["data/truncated"] == 1


def test_fake_data_fills_each_row_and_learns_every_token(tiny_model, tmp_path):
    ids = torch.arange(3).repeat(17, 1).T
    expected = plain_model(tiny_model)(ids, labels=ids).loss.item()
    row = first_step(tiny_model, tmp_path, [], type="fake", seq_len=16, batch_size=3)
    assert (row["loss/mean"], row["perf/tokens"]) == (pytest.approx(expected, rel=1e-5), 3 * 17)


def test_random_fake_data_follows_from_its_seed_and_number():
    config = DemonstrationsConfig(type="fake", length="variable", input_ids="random")
    drawn, again = ([fake_examples(config, 5, 7, 0, n)[0].token_ids.tolist() for n in range(50)] for _ in range(2))
    assert drawn == again
    assert set(map(len, drawn)) == {2, 3, 4, 5} and {token for ids in drawn for token in ids} == set(range(7))
