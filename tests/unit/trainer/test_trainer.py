"""The Trainer, as a script uses it."""

import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from prime_rl.algorithm import LossOutputs
from prime_rl.checksums import weight_checksums
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.rollouts.batch import Batch, read_batch, write_batch
from prime_rl.trainer.trainer import Trainer
from prime_rl.transport.weights import WeightChecksums
from tests.trainer_cases import (
    LOSS_CASES,
    assert_same_gradients,
    chat,
    gradients,
    make_batch,
    make_episodes,
    plain_model,
    plain_scores,
)

STORED = Path(__file__).parents[2] / "stored"
CHATS = [chat("abc", "cba"), chat("abc", "abc"), chat("abd", "dba", "xy", "yx"), chat("abd", "d", "xy", "x")]


def new_trainer(model, **settings):
    return Trainer(model, **{"dtype": "float32", "device": "cpu", "micro_batch_tokens": 32, **settings})


@pytest.fixture(scope="module")
def shared(tiny_model):
    """It never takes a step."""
    return new_trainer(tiny_model), plain_model(tiny_model)


@pytest.fixture
def trainer(shared):
    shared[0].zero_grad()
    return shared[0]


@pytest.fixture
def model(shared):
    shared[1].zero_grad()
    return shared[1]


@pytest.fixture(scope="module")
def rollouts(shared):
    return make_batch(shared[1], noise=0.1).rollouts


def sampled(rollouts):
    return [SimpleNamespace(as_rollout=lambda each=each: replace(each, advantage=0.0)) for each in rollouts]


def plain_answer_logprobs(model, tokenizer, messages):
    ids, learned = [], []
    for message in messages:
        own = tokenizer.encode(f"<|{message['role']}|>{message['content']}<|end|>")
        ids += own
        learned += [False, *[message["role"] == "assistant"] * (len(own) - 1)]
    logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    return logprobs[range(len(ids) - 1), ids[1:]][learned[1:]]


def test_an_advantage_is_a_number_or_one_for_each_token(trainer, model, rollouts):
    rng = np.random.default_rng(0)
    per_token = [rng.normal(size=len(each.logprobs)) for each in rollouts]
    advantages = [2, np.float32(-1), torch.tensor(0.5), per_token[3].tolist(), per_token[4], torch.tensor(per_token[5])]
    trainer.forward_backward(sampled(rollouts), advantages, loss="reinforce")
    terms = [torch.as_tensor(a) * plain_scores(model, each)[0] for each, a in zip(rollouts, advantages, strict=True)]
    (-torch.cat(terms).mean()).backward()
    assert_same_gradients(gradients(trainer), model)


def test_a_stored_batch_keeps_its_tail_draws(trainer, tmp_path):
    (rollout,) = (stored := read_batch(STORED / "tail_draws_v2.batch")).rollouts
    assert rollout.fields["tail_ids"].tolist() == [[9, 127], [21, 21]]
    assert rollout.fields["tail_logprobs"].tolist() == [[-0.5, -3.25], [-np.inf, -np.inf]]
    write_batch(tmp_path / "again", stored)
    assert (tmp_path / "again").read_bytes() == (STORED / "tail_draws_v2.batch").read_bytes()
    assert 0.5 < trainer.forward_backward(stored, loss={"kept_mass_coef": 1})["replay/kept_mass/mean"] < 1


def test_a_stored_batch_keeps_its_hints(tiny_model):
    stored = read_batch(STORED / "hints_v2.batch")
    assert [each.fields["hint_ids"].tolist() for each in stored.rollouts] == [[3, 40, 2, 4], []]
    trainer = Trainer(tiny_model, dtype="float32", algos={"a": AlgoConfig(type="opsd")})
    assert trainer.forward_backward(stored)["teacher_kl/all/mean"] > 0


def test_a_stored_batch_keeps_its_advantages_by_token(trainer, tmp_path):
    stored = read_batch(STORED / "token_advantages_v2.batch")
    assert [each.advantages.tolist() for each in stored.rollouts] == [[0.5, -1.25], [2.0, 2.0]]
    assert [(each.advantage, each.fields) for each in stored.rollouts] == [(-0.375, {}), (2.0, {})]
    write_batch(tmp_path / "again", stored)
    assert (tmp_path / "again").read_bytes() == (STORED / "token_advantages_v2.batch").read_bytes()
    seen = []
    trainer.forward_backward(stored, loss=lambda each: LossOutputs(seen.append(each) or each.log_ratio.sum()))
    assert [each.advantages.tolist() for each in seen] == [[0.5, -1.25], [2.0, 2.0]]


@pytest.mark.parametrize("case", ["ipo", "gspo", "custom"])
def test_several_calls_give_the_gradient_of_one_with_all_their_lists(trainer, model, case):
    rollouts = make_episodes(model).rollouts
    trainer.forward_backward(rollouts, loss=LOSS_CASES[case])
    at_once = gradients(trainer)
    trainer.zero_grad()
    for episodes in ([0], [1, 2], [3, None]):
        trainer.forward_backward([each for each in rollouts if each.episode in episodes], loss=LOSS_CASES[case])
    torch.testing.assert_close(gradients(trainer), at_once, rtol=1e-4, atol=1e-6)


def test_forward_gives_the_plain_logprobs_of_rollouts_and_conversations_and_no_gradient(trainer, model, rollouts):
    unanswered = replace(rollouts[0], sampled=0 * rollouts[0].sampled > 0, logprobs=np.float32([]), masks=None)
    assert [len(each) for each in trainer.forward([unanswered])] == [0]
    expected = [plain_scores(model, each)[0].detach() for each in rollouts]
    torch.testing.assert_close(trainer.forward(sampled(rollouts)), expected)
    expected = [plain_answer_logprobs(model, trainer.tokenizer, each).detach() for each in CHATS]
    torch.testing.assert_close(trainer.forward(CHATS), expected)
    assert not any(gradient.any() for gradient in gradients(trainer).values())


def test_cross_entropy_learns_conversations_and_rollouts_over_the_whole_vocabulary(trainer, model, rollouts):
    answers = torch.cat([plain_answer_logprobs(model, trainer.tokenizer, each) for each in CHATS])
    plain = [plain_scores(model, replace(each, masks=None, temperature=1.0))[0] for each in rollouts]
    (-torch.cat([answers, *plain]).mean()).backward()
    assert trainer.forward_backward(CHATS, loss="cross_entropy") == {"loss/mean": pytest.approx(-answers.mean().item())}
    trainer.forward_backward(rollouts, loss="cross_entropy")
    assert_same_gradients(gradients(trainer), model)


@pytest.mark.parametrize("loss", ["reinforce", "ipo", lambda x: LossOutputs(-(x.advantages * x.log_ratio).sum())])
def test_dpo_is_a_weight_for_each_conversation(trainer, model, loss):
    beta, reference = 0.5, torch.tensor([-9.0, -3, -20, -30])
    ratios = torch.stack([each.sum() for each in trainer.forward(CHATS)]) - reference
    weights = beta * (beta * (ratios[1::2] - ratios[::2])).sigmoid()
    trainer.forward_backward(CHATS, torch.stack([weights, -weights], dim=1).flatten(), loss=loss)

    logprobs = [plain_answer_logprobs(model, trainer.tokenizer, each) for each in CHATS]
    ratios = torch.stack([each.sum() for each in logprobs]) - reference
    (-logsigmoid(beta * (ratios[::2] - ratios[1::2])).sum() / sum(map(len, logprobs))).backward()
    assert_same_gradients(gradients(trainer), model)


def test_a_function_gets_the_inputs_that_its_dict_asks_for(trainer, rollouts):
    def gap(inputs):
        return LossOutputs(
            inputs.trainer_logprobs.sum(), {"gap": (inputs.trainer_logprobs - inputs.ref_logprobs).abs()}
        )

    assert trainer.forward_backward(rollouts, loss={"function": gap, "needs": ["ref_logprobs"]})["loss/gap"] < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: ([], []), "needs a list of rollouts or of conversations"),
        (lambda r: (r[0], [1.0]), "needs a list of rollouts or of conversations"),
        (lambda r: (r, [1.0]), "1 advantages for 6 rollouts"),
        (lambda r: (r, 1.0), "must be a list with an entry for each"),
        (lambda r: (r[:2], [1.0, [1.0]]), r"Rollout 1 has \d+ sampled tokens, and its advantages have the shape \[1\]"),
        (lambda r: (r[:2], [1.0, float("nan")]), "advantage of rollout 1 is NaN"),
        (lambda r: (r[:2], [1.0, None]), "advantage of rollout 1 must be a number"),
        (lambda r: ([replace(r[0], advantage=float("inf"))],), "advantage of rollout 0 is NaN or infinite"),
        (lambda r: (sampled(r),), '"ipo" needs `advantages`'),
        (lambda r: (CHATS, [1] * 4, "cross_entropy"), "takes no advantages"),
        (lambda r: ([r[:2], r[2:]], [1, 1]), "Item 0 is a list.*flatten"),
        (lambda r: (["text"], [1]), "Item 0 is a str"),
        (lambda r: ([r[0], CHATS[0]], [1, 1]), "can't share a list"),
        (lambda r: ([chat("a")], None, "cross_entropy"), "no answer"),
        (lambda r: ([r[0], replace(r[1], masks=None)],), "rollout 1 has no masks"),
        (lambda r: (r, None, "grpo"), "In `loss`: type: this should be 'ipo'"),
        (lambda r: (r, None, {"max_ratoi": 2}), "max_ratoi: unknown key.*`max_ratio`"),
        (lambda r: (r, None, "gspo"), "can't mix a mean over tokens with a mean over episodes"),
        (lambda r: (r, None, {"score_centering": True}), "sample with `mask_logprobs` on"),
    ],
)
def test_bad_input_is_named_and_leaves_the_gradient_as_it_was(trainer, rollouts, call, message):
    trainer.forward_backward(rollouts[:1])
    before = gradients(trainer)
    with pytest.raises(UserError, match=message):
        trainer.forward_backward(*call(rollouts))
    torch.testing.assert_close(gradients(trainer), before, rtol=0, atol=0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails_midway_discards_the_gradient_and_says_so(trainer, rollouts, error, caplog):
    calls = []

    def fails_last(inputs):
        if len(calls) == len(rollouts) - 1:
            assert any(gradient.any() for gradient in gradients(trainer).values())
            raise error("late")
        return LossOutputs(calls.append(1) or inputs.log_ratio.sum())

    trainer.forward_backward(rollouts[:1])
    with pytest.raises(UserError if error is ValueError else error, match="late"):
        trainer.forward_backward(rollouts, loss=fails_last)
    assert "gradient since the last step is discarded" in caplog.text
    assert not any(gradient.any() for gradient in gradients(trainer).values())
    with pytest.raises(UserError, match="no gradient to apply"):
        trainer.optim_step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch_token": 1}, "unknown key.*`micro_batch_tokens`"),
        ({"lr": 1e-5}, r"unknown key.*`optim\.lr`"),
        ({"lora": {"r": 4}}, "In `lora`: r: unknown key"),
        ({"dtype": "float16"}, "dtype: this should be"),
        ({"keep_batches": 3}, "no run folder"),
        ({"scheduler": {"type": "cosine"}}, "needs `max_steps`"),
        ({"max_steps": 0}, "`max_steps` must be a whole number"),
        ({"seq_len": 10**6}, "8192 positions"),
    ],
)
def test_a_bad_setting_is_named(tiny_model, settings, message):
    with pytest.raises(UserError, match=message):
        new_trainer(tiny_model, **settings)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.5}])
def test_a_saved_state_goes_on_to_the_same_bits_beside_its_model_and_the_scripts_state_is_its_own(
    tiny_model, tmp_path, lora
):
    def learn(trainer):
        trainer.forward_backward(CHATS)
        return trainer.optim_step()

    before = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    settings = {"optim": {"lr": 1e-3}, "scheduler": {"type": "linear"}, "max_steps": 4, "loss": "cross_entropy"}
    first, second = (new_trainer(tiny_model, lora=lora, seed=3, **settings) for _ in range(2))
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        learn(first)
        first.save_model(tmp_path)
        first.save_state(tmp_path)
    second.load_state(tmp_path)
    assert second.step == 2 and learn(first) == learn(second) and second.step == 3
    torch.testing.assert_close(second.policy.master_weights, first.policy.master_weights, rtol=0, atol=0)
    assert (tmp_path / "notes.txt").read_text() == "mine" and len(list(tmp_path.glob("*model.safetensors"))) == 1
    assert torch.get_rng_state().equal(before[0]) and signal.getsignal(signal.SIGINT) == before[1]


def test_the_saved_model_and_weights_are_the_stepped_ones(tiny_model, rollouts, tmp_path):
    trainer = new_trainer(tiny_model, dtype="bfloat16", optim={"weight_decay": 0})
    trainer.forward_backward(rollouts)
    with pytest.raises(UserError, match="Call `optim_step` or `zero_grad` before"):
        trainer.save_state(tmp_path)
    with pytest.raises(UserError, match="`lr` must be"):
        trainer.optim_step(lr=-1)
    assert trainer.optim_step(lr=0.01)["optim/lr"] == 0.01
    trainer.save_model(tmp_path / "model")
    trainer.save_weights(tmp_path / "update")
    start, saved, sent = (load_file(each / "model.safetensors") for each in (tiny_model, *sorted(tmp_path.iterdir())))
    assert max((saved[name] - start[name]).abs().max() for name in start) == pytest.approx(0.01, rel=1e-3)
    torch.testing.assert_close(sent, {name: each.bfloat16() for name, each in saved.items()}, rtol=0, atol=0)
    assert read_record(tmp_path / "update/checksums.json", WeightChecksums) == weight_checksums(sent.items())


def test_no_save_replaces_what_is_not_its_own(trainer, tiny_model, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    for name in ("checkpoint/mine.txt", "model-00001-of-00002.safetensors"):
        (tmp_path / name).write_text("mine")
    for save, message in [
        (trainer.save_weights, "holds something else"),
        (trainer.save_state, "holds something else"),
        (trainer.save_model, "holds other weights"),
        (trainer.load_state, "holds no saved state"),
    ]:
        with pytest.raises(UserError, match=message):
            save(tmp_path)
    with pytest.raises(UserError, match="the model that the training began with"):
        trainer.save_model(tiny_model)
    assert len(list(tmp_path.rglob("*"))) == 3


def test_a_runs_checkpoint_is_a_state_to_go_on_from():
    trainer = new_trainer(STORED / "v2/weights")
    trainer.load_state(checkpoint := min((STORED / "v2/checkpoints").glob("step_*")))
    assert f"step_{trainer.step}" == checkpoint.name
    assert trainer.forward_backward(Batch(3, read_batch(STORED / "v2/rollouts/step_2.batch").rollouts))["loss/mean"]
