import base64
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from msgspec import msgpack

from prime_rl.algorithm import LossOutputs
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import HEADER, Batch, Shard, read_batch, write_batch
from prime_rl.rollouts.episodes import Completion, Episode, Turn
from prime_rl.rollouts.fields import FIELDS, TokenField, read_field
from prime_rl.trainer.batch import check_rollouts
from prime_rl.trainer.custom_loss import try_loss
from tests.trainer_cases import SEQ_LEN, make_trainer

SEEN = []


@pytest.fixture
def declared(monkeypatch):
    monkeypatch.setitem(FIELDS, "doubled", TokenField("int32"))
    monkeypatch.setitem(FIELDS, "routes", TokenField("int16", per="input token"))
    monkeypatch.setitem(FIELDS, "halves", TokenField("float16", per="mask id"))


def sent(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def turn(prompt, reply, number=0):
    """Each value tells its token: a route is the token that was read and the turn that read it."""
    masks = SamplingMasks.from_lists([range(token, token + 1 + token % 3) for token in reply], 128)
    arrays = {
        "doubled": 2 * np.array(reply),
        "routes": np.array([(token, number) for token in [*prompt, *reply][:-1]]),
        "halves": masks.to_ids()[0] / 2,
    }
    fields = {
        name: read_field(name, [sent(arrays[name][:1]), None, sent(arrays[name][1:])])
        for name in arrays
        if name in FIELDS
    }
    return Turn(np.int32(prompt), Completion(np.int32(reply), np.float32(reply) / -128, masks, False, 0, fields), 0)


def episode(number, turns=None):
    """The second turn continues the first, and the third rewrites the history."""
    turns = turns or [turn([1, 2], [10, 11]), turn([1, 2, 10, 11, 3], [12], 1), turn([1, 4], [13, 14], 2)]
    return Episode(turns=turns, reward=1.0, advantage=0.5).rollouts(number, group=5, source="a", temperature=1.0)


def spy(inputs):
    SEEN.append(inputs)
    return LossOutputs(inputs.trainer_logprobs.sum())


def test_turns_are_joined_until_the_history_is_rewritten():
    first, second = episode(7)
    assert (first.token_ids.tolist(), second.token_ids.tolist()) == ([1, 2, 10, 11, 3, 12], [1, 4, 13, 14])
    assert first.token_ids[first.sampled].tolist() == (first.logprobs * -128).tolist() == [10, 11, 12]
    assert first.masks.to_lists() == [[10, 11], [11, 12, 13], [12]]
    assert (first.episode, second.episode, first.fields) == (7, 7, {})


@pytest.mark.parametrize("micro_batch_tokens", [2048, 1])
def test_a_declared_field_travels_from_a_reply_to_the_loss(declared, micro_batch_tokens, tiny_model, tmp_path):
    first, second = episode(7)
    write_batch(tmp_path / "b", Batch(1, [first, *episode(3, [turn([1, 3, 3], [20])]), second]))
    loss = {"type": "custom", "import_path": f"{__name__}:spy"}
    config = TrainerConfig(loss=loss, micro_batch_tokens=micro_batch_tokens, micro_batch_stretch=1)
    SEEN.clear()
    make_trainer(tiny_model, config).forward_backward(read_batch(tmp_path / "b"))
    long, short = SEEN
    assert (long.inference_logprobs * -256).tolist() == long.fields["doubled"].tolist() == [20, 22, 24, 26, 28]
    assert long.fields["routes"].tolist() == [[2, 0], [10, 0], [3, 1], [4, 2], [13, 2]]
    masks = [(2 * row).tolist() for row in long.fields["halves"].split(long.mask_sizes.tolist())]
    assert masks == [[10, 11], [11, 12, 13], [12], [13, 14], [14, 15, 16]]
    assert {name: rows.tolist() for name, rows in short.fields.items()} == {
        "doubled": [40],
        "routes": [[3, 0]],
        "halves": [10, 10.5, 11],
    }


def weighted(inputs, name):
    return LossOutputs(loss=(inputs.fields[name] * inputs.trainer_logprobs).sum())


def test_a_loss_that_reads_a_declared_field_may_start(declared):
    try_loss(LossConfig(type="custom", import_path=f"{__name__}:weighted", kwargs={"name": "doubled"}))
    with pytest.raises(UserError, match="KeyError: 'tripled'"):
        try_loss(LossConfig(type="custom", import_path=f"{__name__}:weighted", kwargs={"name": "tripled"}))


def test_an_input_token_keeps_the_row_of_the_turn_that_first_read_it(declared):
    assert episode(0)[0].fields["routes"].tolist() == [[1, 0], [2, 0], [10, 0], [11, 1], [3, 1]]


def test_a_field_that_is_missing_misaligned_or_unknown_is_an_error(declared, tmp_path):
    first, second = episode(0)
    for name, rows in first.fields.items():
        with pytest.raises(ValueError, match=f"{len(rows) - 1} rows of `{name}` for {len(rows)}"):
            replace(first, fields={name: rows[1:]})
    for pieces in ([None], ["bm90IG5weQ=="], [sent(np.array([0.5]))]):
        with pytest.raises(ValueError, match="`doubled` can't be read"):
            read_field("doubled", pieces)
    with pytest.raises(UserError, match="rollout 1 has no `doubled`"):
        check_rollouts(Shard.of(Batch(1, [first, replace(second, fields={})])), 128, SEQ_LEN)
    write_batch(tmp_path / "b", Batch(1, [first]))
    del FIELDS["routes"]
    with pytest.raises(UserError, match="no per-token field `routes`"):
        read_batch(tmp_path / "b")
    FIELDS["routes"] = None  # for monkeypatch to remove


def test_a_version_1_batch_has_an_episode_for_each_rollout_and_unused_features_add_no_bytes(tmp_path):
    stored = Path(__file__).parents[2] / "stored/v1/rollouts/step_2.batch"
    batch = read_batch(stored)
    assert batch.episodes().tolist() == list(range(39))
    write_batch(tmp_path / "b", batch)
    old, new = stored.read_bytes(), (tmp_path / "b").read_bytes()
    old_body, new_body = msgpack.decode(old[HEADER.size :]), msgpack.decode(new[HEADER.size :])
    assert len(new_body.pop("index")) < 64 * len(batch.rollouts)
    assert (old[4], new[4], old_body) == (1, 2, new_body)
