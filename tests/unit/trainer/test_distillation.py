"""The KL terms, score centering and the kept-mass term, through the trainer, against float64 over all the logits."""

import json
import re
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from prime_rl.algorithm import LossOutputs
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.shared import CheckpointConfig, ModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.models.teacher import check_teacher
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.trainer.custom_loss import try_loss
from prime_rl.trainer.heads import Head, SampledTokens
from prime_rl.trainer.model.frozen import FrozenModel, FrozenModels
from prime_rl.trainer.model.policy import Logits
from prime_rl.trainer.model.probe import HeadShape
from prime_rl.trainer.packing import IDLE
from prime_rl.trainer.rl import train
from tests.distillation_cases import (
    END,
    OTHER_END,
    SELF_TAUGHT,
    SERVER,
    TEACHERS,
    all_logits,
    opd,
    plain_kept_mass,
    plain_kl_with_draws,
    plain_objective,
    save_teacher,
    save_with_other_end,
    scored_batch,
    use_frozen,
    with_draws,
    with_hints,
)
from tests.trainer_cases import (
    LOSS_CASES,
    SEQ_LEN,
    assert_same_gradients,
    gradients,
    make_batch,
    make_run,
    make_trainer,
    metrics_of,
    plain_model,
)

pytestmark = pytest.mark.slow

GRPO = AlgoConfig()


class Bench:
    """One policy and its frozen models, loaded once. The "biased" teacher also stands in for a starting model."""

    def __init__(self, student, folder):
        self.teachers = {name: save_teacher(config, student, folder / name) for name, config in TEACHERS.items()}
        self.teacher, self.start = self.teachers["biased"], str(self.teachers["biased"])
        self.model, self.trainer = plain_model(student).double(), make_trainer(student, TrainerConfig())
        self.batches = {on: scored_batch(self.model, plain_model(self.teacher), on) for on in (True, False)}
        self.drawn = with_draws(self.batches[True], self.model, plain_model(self.teacher))
        self.policy, self.load = self.trainer.policy, self.trainer.frozen.load

    def train(self, batch, loss, algos, micro_batch_tokens=2048, ends=()):
        self.policy.micro_batch_tokens = micro_batch_tokens
        use_frozen(self.trainer, self.start, algos, ends).zero_grad()
        return self.trainer.forward_backward(batch, loss=loss), gradients(self.trainer)

    def assert_plain(self, batch, loss, algos, plain_loss=None, plain_algos=None, ends=()):
        self.model.zero_grad()
        plain = LossConfig(**(loss if plain_loss is None else plain_loss))
        total, expected = plain_objective(self.model, batch, plain, plain_algos or algos, self.start, ends)
        total.backward()
        for micro_batch_tokens in (2048, 40):
            metrics, found = self.train(batch, loss, algos, micro_batch_tokens, ends)
            assert_same_gradients(found, self.model, 2e-5)
            if plain_loss is None:
                terms = {
                    name: value for name, value in metrics.items() if re.search("r_kl|e_kl|/mask/|^loss/mean", name)
                }
                assert terms == pytest.approx(expected, abs=1e-5, rel=1e-5)
        return metrics


@pytest.fixture(scope="module")
def bench(tiny_model, tmp_path_factory):
    return Bench(tiny_model, tmp_path_factory.mktemp("teachers"))


def without_rewards(batch):
    return replace(batch, rollouts=[replace(rollout, advantage=0.0) for rollout in batch.rollouts])


def only(batch, source):
    return replace(batch, rollouts=[rollout for rollout in batch.rollouts if rollout.source == source])


EACH_KL = pytest.mark.parametrize(
    ("replay", "keys"),
    [
        *((True, {**keys, "base_url": url}) for url in (None, SERVER) for keys in ({}, {"kl_over": "token"})),
        (True, {"kl": "forward"}),
        (True, {"top_k": 4}),
        (True, {"top_k": 4, "kl": "forward", "base_url": SERVER}),
        (True, {"kl_over": "vocabulary"}),
        (False, {}),
        (False, {"base_url": SERVER}),
        (False, {"kl_over": "vocabulary", "kl": "forward"}),
    ],
    ids=str,
)


@EACH_KL
def test_distillation_alone_is_its_plain_formula(bench, replay, keys):
    batch = without_rewards(only(bench.batches[replay], "a"))
    assert bench.assert_plain(batch, {}, {"a": opd(bench.teacher, **keys)})["teacher_kl/all/mean"] > 0.1


@EACH_KL
def test_end_tokens_count_as_one_in_each_kl(bench, replay, keys):
    ends = list(range(2, 128, 9))  # so many that sampled tokens, masks and top ids each have none, one or several
    batch = without_rewards(only(scored_batch(bench.model, plain_model(bench.teacher), replay, ends), "a"))
    algos = {"a": opd(bench.teacher, **keys)}
    merged = bench.assert_plain(batch, {}, algos, ends=ends)
    apart, _ = bench.train(without_rewards(only(bench.batches[replay], "a")), {}, algos)
    assert abs(merged["teacher_kl/all/mean"] - apart["teacher_kl/all/mean"]) > 1e-3


@pytest.mark.parametrize("ends", [[], list(range(2, 128, 9))], ids=["", "ends"])
@pytest.mark.parametrize(
    "keys", [{}, {"top_k": 4}, {"base_url": SERVER}, {"top_k": 4, "base_url": SERVER}, {"kl": "forward"}], ids=str
)
def test_tail_draws_extend_the_reverse_kl_alone(bench, keys, ends):
    teacher, algos = plain_model(bench.teacher), {"a": opd(bench.teacher, **keys)}
    batch = without_rewards(only(scored_batch(bench.model, teacher, True, ends), "a"))
    extended = bench.assert_plain(with_draws(batch, bench.model, teacher), {}, algos, ends=ends)
    inside, _ = bench.train(batch, {}, algos, ends=ends)
    assert (abs(extended["teacher_kl/all/mean"] - inside["teacher_kl/all/mean"]) < 1e-5) == ("kl" in keys)


@pytest.mark.parametrize("top_k", [0, 3])
def test_tail_draws_extend_the_reference_kl(bench, top_k):
    bench.assert_plain(bench.drawn, {"reference_kl": 0.3, "reference_top_k": top_k}, {})


@pytest.mark.parametrize(
    ("case", "has_draws"),
    [("ipo", False), ("gspo", False), *((case, True) for case in LOSS_CASES if "custom" not in case)],
)
def test_the_kept_mass_term_is_its_plain_formula(bench, case, has_draws):
    batch = bench.drawn if has_draws else bench.batches[True]
    bench.assert_plain(batch, {**LOSS_CASES[case], "kept_mass_coef": 0.7}, {})


def test_a_power_of_the_kept_mass_weights_the_term(bench):
    bench.assert_plain(bench.drawn, {"kept_mass_coef": 30, "kept_mass_power": 0.8, "kept_mass_per_id": True}, {})


def test_centering_leaves_the_kept_mass_term_whole(bench):
    bench.assert_plain(bench.drawn, {"type": "reinforce", "score_centering": True, "kept_mass_coef": 0.7}, {})


def test_on_good_rollouts_the_term_gives_back_the_gradient_over_the_vocabulary(bench):
    rollouts = [replace(each, advantage=abs(each.advantage), fields={}) for each in bench.batches[True].rollouts]
    _, found = bench.train(Batch(1, rollouts), {"type": "reinforce", "kept_mass_coef": 1}, {})
    _, expected = bench.train(Batch(1, [replace(each, masks=None) for each in rollouts]), "reinforce", {})
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def kept_mass_by_hand(inputs):
    logprobs = inputs.advantages * inputs.trainer_logprobs + inputs.advantages.clamp(min=0) * inputs.log_kept_mass
    return LossOutputs(-logprobs.sum())


def test_a_custom_loss_gets_the_kept_mass_and_can_have_the_term(bench):
    loss = custom(kept_mass_by_hand, needs=["log_kept_mass"])
    try_loss(LossConfig(**loss))
    bench.assert_plain(bench.drawn, loss, {}, {"type": "reinforce", "kept_mass_coef": 1})
    loss = custom(clipped_weight, kept_mass_coef=2)
    bench.assert_plain(bench.drawn, loss, {}, {**LOSS_CASES["cispo"], "kept_mass_coef": 2})


def test_with_draws_no_term_and_no_metric_takes_the_dense_head(bench, monkeypatch):
    monkeypatch.setattr("prime_rl.trainer.replay.dense.logit_tiles", None)
    metrics, _ = bench.train(bench.drawn, {"kept_mass_coef": 1}, {})
    masses = [
        plain_kept_mass(row / rollout.temperature, rollout.masks.row(n).tolist(), rollout, n).exp().item()
        for rollout in bench.drawn.rollouts
        for n, row in enumerate(all_logits(bench.model, rollout))
    ]
    assert metrics["replay/kept_mass/mean"] == pytest.approx(np.mean(masses), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tail_ids", lambda ids, rollout: ids + 128, "tail draw .at token 0"),
        ("tail_ids", lambda ids, rollout: 0 * ids + rollout.token_ids[rollout.sampled, None], "tail draw .at token 1"),
        ("tail_logprobs", lambda logprobs, rollout: logprobs * np.nan, "tail draw .at token 0"),
        ("tail_logprobs", lambda logprobs, rollout: logprobs[:, 1:], "one shape"),
    ],
)
def test_draws_that_no_sampler_made_are_refused(bench, name, damage, message):
    rollout = bench.drawn.rollouts[0]
    fields = rollout.fields | {name: damage(rollout.fields[name], rollout)}
    with pytest.raises(UserError, match=f"rollout 0 has .*{message}"):
        bench.train(Batch(1, [replace(rollout, fields=fields)]), {}, {})


@pytest.mark.parametrize("keys", [{}, {"reference_top_k": 3}, {"reference_kl_over": "vocabulary"}, None], ids=str)
def test_the_reference_kl_is_its_plain_formula(bench, keys):
    bench.assert_plain(bench.batches[keys is not None], {"reference_kl": 0.3, **(keys or {})}, {})


@pytest.mark.parametrize("case", ["gspo", "dropped sequences", "custom"])
def test_each_source_has_its_own_teacher_beside_rewards_and_a_reference(bench, case):
    own = opd(bench.teachers["scaled and padded"], top_k=2, kl_weight=0.5)
    algos = {"a": opd(bench.teacher, base_url=SERVER), "b": own} if case == "gspo" else {"a": GRPO, "b": own}
    bench.assert_plain(bench.batches[True], {**LOSS_CASES[case], "reference_kl": 0.2}, algos)


@pytest.mark.parametrize("kind", ["windowed", "unpackable"])
def test_a_teacher_reads_each_sequence_as_it_would_alone(bench, kind):
    assert bench.load(str(bench.teachers[kind])).can_pack == (kind == "windowed")
    bench.assert_plain(bench.batches[True], {}, {"a": opd(bench.teachers[kind]), "b": GRPO})


def test_a_teacher_reads_only_its_own_sources_rollouts_and_their_shared_prefix_once(bench):
    teacher, batch, micro_batches = bench.load(str(bench.teacher)), bench.batches[True], []
    with teacher.register_forward_pre_hook(lambda _, inputs: micro_batches.append(inputs[0])):
        bench.train(batch, {}, {"a": GRPO, "b": opd(bench.teacher)})
    sequences = [rollout.token_ids[:-1].tolist() for rollout in only(batch, "b").rollouts]
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert [len(micro_batch.token_ids) for micro_batch in micro_batches] == [len(prefixes)]


def test_a_teacher_with_a_shorter_head_gives_the_missing_ids_its_mean_logit(bench):
    source = ModelConfig(name=str(bench.teacher), dtype="float32")
    found = FrozenModel(source, 140, SEQ_LEN, bench.policy.ranks)(
        replace(IDLE, token_ids=np.array([139])), np.array([0])
    )
    (logits,) = found.hidden @ found.weight.T
    torch.testing.assert_close(logits[128:], logits[:128].mean().expand(12))


def test_a_served_teachers_top_ids_beyond_the_students_head_are_ignored(bench):
    def padded(rollout):
        ids = rollout.fields["teacher_top_ids"].copy()
        ids[:, -1] = 130
        return replace(rollout, fields={**rollout.fields, "teacher_top_ids": ids})

    batch = Batch(1, [padded(rollout) for rollout in only(bench.batches[True], "a").rollouts])
    algos, plain_algos = ({"a": opd(bench.teacher, top_k, SERVER)} for top_k in (5, 4))
    bench.assert_plain(batch, {}, algos, plain_algos=plain_algos)


@pytest.mark.parametrize(
    ("reader", "micro_batch_tokens"), [("policy", 2048), ("policy", 12), ("policy", 0), ("reference", 2048)]
)
def test_a_model_after_a_hint_teaches_over_the_mask_and_its_tail(bench, tiny_model, reader, micro_batch_tokens):
    batch, student = with_hints(without_rewards(bench.drawn)), plain_model(tiny_model).double()
    algos = {name: algo.model_copy(update={"demo_reader": reader}) for name, algo in SELF_TAUGHT.items()}
    trainer = make_trainer(tiny_model, TrainerConfig(), algos=algos)
    trainer.policy.micro_batch_tokens = micro_batch_tokens
    for model in (student, trainer.policy.model):  # as if it had been trained since the start
        model.model.norm.weight.data *= 1.05
    trainer.forward_backward(batch)
    for rollout in (each for each in batch.rollouts if len(each.fields.get("hint_ids", ()))):
        ids = np.append(hint := rollout.fields["hint_ids"], rollout.token_ids[1:])
        teacher = all_logits(
            student if reader == "policy" else bench.model,
            replace(rollout, token_ids=ids, sampled=np.pad(rollout.sampled, (len(hint) - 1, 0))),
        )
        rows = zip(all_logits(student, rollout) / 0.8, teacher.detach() / 0.8, rollout.masks.to_lists(), strict=True)
        total = sum(plain_kl_with_draws(*row, rollout, n, 0, ()) for n, row in enumerate(rows))
        (total / sum(len(each.logprobs) for each in batch.rollouts)).backward()
    assert_same_gradients(gradients(trainer), student, 1e-4)
    assert len(trainer.frozen._loaded) == (reader == "reference")


def test_a_kl_without_weight_is_logged_and_has_no_backward_pass(bench, monkeypatch):
    monkeypatch.setattr("prime_rl.trainer.replay.dense.HeadGradients", None)
    algos = {"a": opd(bench.teacher, kl_over="vocabulary", kl_weight=0)}
    assert bench.assert_plain(only(bench.batches[True], "a"), {"kept_mass_coef": 0}, algos)["teacher_kl/all/mean"] > 0.1


def test_the_logged_dense_kl_of_bfloat16_models_is_not_drowned_by_rounding():
    torch.manual_seed(0)
    states, weight = torch.randn(8, 64) * (1 + 1e-3 * torch.randn(2, 8, 64)), torch.randn(500, 64).bfloat16()
    rollout = Rollout(np.zeros(9, np.int32), np.arange(9) > 0, np.zeros(8, np.float32), None, 1, 0, 0, 0, 0, "a")
    tokens = SampledTokens([rollout], weight.device)
    own, other = (Head(Logits(hidden.bfloat16(), weight, HeadShape()), tokens) for hidden in states)
    log_p, log_t = ((head.hidden.double() @ weight.double().T).log_softmax(1) for head in (own, other))
    exact = (log_p.exp() * (log_p - log_t)).sum().item()
    assert own.full_kl(other, "reverse", np.arange(8)).sum().item() == pytest.approx(exact, rel=0.02)
    assert own.full_kl(other, "reverse").sum().item() == pytest.approx(exact, rel=0.02)


def test_only_ids_from_outside_its_mask_can_correct_a_student_that_is_sure_and_wrong(bench):
    masks = SamplingMasks.from_lists([[6]], 128)
    batch = Batch(1, [Rollout(np.int32([5, 6]), np.array([False, True]), np.float32([0]), masks, 1, 0, 0, 0, 0, "a")])
    (best,) = all_logits(plain_model(bench.teacher), batch.rollouts[0]).argmax(1).tolist()
    metrics, found = bench.train(batch, {}, {"a": opd(bench.teacher)})
    assert metrics["teacher_kl/all/mean"] == 0 < metrics["teacher_kl/full_vocab/mean"]
    assert not any(gradient.any() for gradient in found.values())

    fields = {"tail_ids": np.int32([[best]]), "tail_logprobs": np.float32([[-1]])}
    for each, top_k in ((batch, 1), (Batch(1, [replace(batch.rollouts[0], fields=fields)]), 0)):
        metrics, found = bench.train(each, {}, {"a": opd(bench.teacher, top_k=top_k)})
        assert metrics["replay/ratio/mean"] == 1
        stepped = {name: weight - 1e-3 * found[name] for name, weight in bench.model.named_parameters()}
        before, after = (
            torch.func.functional_call(bench.model, own, torch.tensor([[5]])).logits[0, 0] for own in ({}, stepped)
        )
        assert after[best] - after[6] > before[best] - before[6]


@pytest.mark.parametrize("case", ["ipo", "reinforce", "ppo by sequence", "cispo", "icepop"])
def test_centering_is_its_plain_formula(bench, case):
    loss = LOSS_CASES[case] | ({"eps": 0.1} if case == "ipo" else {})
    bench.assert_plain(bench.batches[True], {**loss, "score_centering": True}, {})


def clipped_weight(inputs):
    weights = inputs.log_ratio.detach().exp().clamp(0.7, 1.3)
    return LossOutputs(-(inputs.advantages * weights * inputs.trainer_logprobs).sum(), {"tokens": len(weights)})


def custom(function, **keys):
    return {"type": "custom", "import_path": f"{__name__}:{function.__name__}", **keys}


def test_a_custom_loss_is_centred_as_a_built_in_one_is(bench):
    loss, batch = custom(clipped_weight, score_centering=True), bench.batches[True]
    try_loss(LossConfig(**loss))
    metrics = bench.assert_plain(batch, loss, {}, {**LOSS_CASES["cispo"], "score_centering": True})
    assert metrics["loss/tokens"] == pytest.approx(sum(len(rollout.logprobs) for rollout in batch.rollouts) / 6)


def by_hand(inputs):
    """Forward KL to the teacher, reverse KL to the reference, and centred REINFORCE."""
    log_p, places = inputs.trainer_mask_logprobs, []
    centred = inputs.trainer_logprobs - inputs.mask_sums(inputs.inference_mask_logprobs.exp() * log_p)
    loss = -(inputs.advantages * centred).sum() + 0.3 * (log_p.exp() * (log_p - inputs.ref_mask_logprobs)).sum()
    if (log_t := inputs.teacher_mask_logprobs) is not None:
        loss, places = loss + (log_t.exp() * (log_t - log_p)).sum(), [(log_t, inputs.teacher_logprobs)]
    sampled = inputs.mask_ids == inputs.per_id(inputs.token_ids)
    gaps = [
        inputs.mask_sums(each * sampled) - own
        for each, own in [*places, (inputs.ref_mask_logprobs, inputs.ref_logprobs)]
    ]
    return LossOutputs(loss, {"gap": torch.cat(gaps).abs(), "id": inputs.mask_ids[sampled].double()})


def test_a_custom_loss_gets_the_distributions_that_it_asks_for(bench):
    needs = [f"{whose}_mask_logprobs" for whose in ("trainer", "inference", "teacher", "ref")]
    loss, batch = custom(by_hand, needs=[*needs, "teacher_logprobs", "ref_logprobs"]), bench.batches[True]
    try_loss(LossConfig(**loss))
    teacher, plain = bench.teachers["scaled and padded"], {"type": "reinforce", "score_centering": True}
    algos, plain_algos = ({"a": GRPO, "b": opd(teacher, kl="forward", kl_weight=weight)} for weight in (0, 1))
    metrics = bench.assert_plain(batch, loss, algos, {**plain, "reference_kl": 0.3}, plain_algos)
    sampled = np.concatenate([rollout.token_ids[rollout.sampled] for rollout in batch.rollouts])
    assert (metrics["loss/gap"], metrics["loss/id"]) == (0, pytest.approx(sampled.mean()))


def test_the_loss_in_the_docs_is_the_jensen_shannon_divergence(bench, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/distillation.md").read_text()
    code, toml = re.search(r"```python\n(.*?)```.*?```toml\n(.*?)```", page, re.DOTALL).groups()
    settings, batch = tomllib.loads(toml), only(bench.batches[True], "a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path(re.search(r'"(\w+\.py):', toml)[1]).write_text(code)
    try_loss(LossConfig(**settings["trainer"]["loss"]))
    algo = AlgoConfig(**settings["orchestrator"]["algo"] | {"teacher": {"name": str(bench.teacher)}})
    teacher, expected = plain_model(bench.teacher), []
    for rollout in batch.rollouts:
        for *rows, mask in zip(
            all_logits(bench.model, rollout), all_logits(teacher, rollout), rollout.masks.to_lists(), strict=True
        ):
            p, t = ((row[mask] / rollout.temperature).softmax(0) for row in rows)
            expected.append(sum((each * (2 * each / (p + t)).log()).sum().item() for each in (p, t)) / 2)
    metrics, _ = bench.train(batch, settings["trainer"]["loss"], {"a": algo})
    assert metrics["loss/mean"] == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("replay", "loss", "keys", "message"),
    [
        (False, {"score_centering": True}, None, "score_centering needs masks"),
        (False, {"kept_mass_coef": 1}, None, "kept_mass_coef needs masks"),
        (False, {"reference_kl": 1, "reference_top_k": 2}, None, "reference_top_k needs masks"),
        (False, custom(by_hand, needs=["trainer_mask_logprobs"]), None, "`trainer_mask_logprobs` .* needs masks"),
        (True, custom(by_hand, needs=["teacher_logprobs"]), None, "has no teacher"),
        (False, {}, {"top_k": 2}, "teacher.top_k needs masks"),
        (False, {}, {"kl_over": "mask"}, '"mask" needs masks'),
        (False, {}, {"kl": "forward"}, '"forward" needs masks'),
        (True, {}, {"base_url": SERVER, "top_k": 6}, "`teacher_top_ids` has fewer"),
    ],
)
def test_a_term_that_the_batch_cannot_give_is_refused(bench, replay, loss, keys, message):
    with pytest.raises(UserError, match=f"batch 1: .*{message}"):
        bench.train(only(bench.batches[replay], "a"), loss, {"a": opd(bench.teacher, **keys)} if keys else {})


def test_a_batch_that_was_made_for_another_config_is_refused(bench):
    served, plain = opd(bench.teacher, base_url=SERVER), make_batch(bench.model)
    cooled = Batch(1, [replace(bench.batches[False].rollouts[0], temperature=0.5)])
    for batch, loss, algos, message in [
        (plain, {"score_centering": True}, {}, "'test' lacks the sampler's probabilities"),
        (plain, {}, {"test": served}, "lacks its `teacher_logprobs`"),
        (plain, {}, {"other": served}, "'test' is not in the config"),
        (cooled, {}, {"a": served}, "temperature = 1"),
    ]:
        with pytest.raises(UserError, match=message):
            bench.train(batch, loss, algos)


@pytest.mark.parametrize("change", ["vocabulary", "normalizer", "positions", "folder"])
def test_a_teacher_that_does_not_fit_is_refused_at_the_start(bench, tiny_model, tmp_path, change):
    folder = shutil.copytree(bench.teacher, tmp_path / "teacher")
    path = folder / ("config.json" if change == "positions" else "tokenizer.json")
    content = json.loads(path.read_text())
    if change == "vocabulary":
        ids = content["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
    changes = {"normalizer": {"normalizer": {"type": "Lowercase"}}, "positions": {"max_position_embeddings": 32}}
    path.write_text(json.dumps(content | changes.get(change, {})))
    message = {
        "vocabulary": "another tokenizer .* is 'a' for the student, and 'b' for the teacher",
        "normalizer": "another tokenizer .* splits the same text",
        "positions": "has only 32 positions",
        "folder": "not a model folder. Check `teacher.name`",
    }[change]
    algo = opd(tmp_path / "absent" if change == "folder" else folder)
    with pytest.raises(UserError, match=message):
        train(TrainerConfig(), make_run(tmp_path / "run", tiny_model, max_steps=1), algos={"test": algo})


def test_a_model_with_two_roles_is_held_once_and_none_is_held_unless_it_is_used(bench):
    start, algos = ModelConfig(name=bench.start, dtype="bfloat16"), {"a": opd(f"{bench.start}/"), "b": GRPO}
    frozen = FrozenModels(bench.policy, start, SEQ_LEN, algos)
    assert frozen.teachers == {"a": (reference := frozen.load_reference())}
    assert {(weight.dtype, weight.requires_grad) for weight in reference.parameters()} == {(torch.bfloat16, False)}
    assert not FrozenModels(bench.policy, start, SEQ_LEN, {"a": opd("absent", base_url=SERVER)})._loaded


def test_a_run_nears_its_teacher_and_after_a_resume_its_reference_is_still_the_start(bench, tiny_model, tmp_path):
    config = TrainerConfig(optim={"lr": 1e-4}, loss={"reference_kl": 0.01})
    batches = [replace(without_rewards(make_batch(bench.model)), step=step) for step in (1, 2, 3)]
    whole, resumed = (
        make_run(tmp_path / name, tiny_model, batches, dtype="bfloat16", ckpt=CheckpointConfig(interval=2))
        for name in ("whole", "resumed")
    )
    train(config, whole, algos=(algos := {"test": opd(bench.teacher)}))
    shutil.copytree(whole.folder.checkpoint(2), resumed.folder.checkpoint(2))
    train(config, replace(resumed, start_step=2), algos=algos)
    first, last, again = metrics_of(whole, 1), metrics_of(whole, 3), metrics_of(resumed, 3)
    assert last["teacher_kl/all/mean"] < first["teacher_kl/all/mean"]
    for name in ("reference_kl/all/mean", "reference_kl/full_vocab/mean"):
        assert first[name] == 0 < last[name] == again[name]
    weights = (load_file(run.folder.weights / "model.safetensors") for run in (whole, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{"top_k": 4}, {"top_k": 4, "base_url": SERVER}, {"kl_over": "vocabulary"}], ids=str)
def test_a_gpu_gives_the_plain_terms(bench, tiny_model, keys):
    config = TrainerConfig(loss={"type": "reinforce", "score_centering": True, "reference_kl": 0.3})
    trainer, algos = make_trainer(tiny_model, config, device="cuda"), {"a": opd(bench.teacher, **keys), "b": GRPO}
    use_frozen(trainer, bench.start, algos).forward_backward(bench.batches[True])
    bench.model.zero_grad()
    plain_objective(bench.model, bench.batches[True], config.loss, algos, bench.start)[0].backward()
    assert_same_gradients(gradients(trainer), bench.model, 1e-3)


@pytest.mark.parametrize("replay", [True, False])
def test_a_teacher_that_differs_only_in_its_end_token_has_nothing_to_teach(bench, tiny_model, tmp_path, replay):
    teacher = save_with_other_end(tiny_model, tmp_path / "teacher")
    ends = check_teacher(str(teacher), ModelConfig(name=str(tiny_model)), SEQ_LEN)
    assert ends == [END, OTHER_END]
    batch = without_rewards(make_batch(bench.model, replay=replay))
    algos = {"test": opd(teacher, kl_over="vocabulary")}
    assert bench.train(batch, {}, algos)[0]["teacher_kl/all/mean"] > 1e-5
    train(TrainerConfig(), run := make_run(tmp_path / "run", tiny_model, [batch]), algos=algos)
    assert metrics_of(run, 1)["teacher_kl/all/mean"] == pytest.approx(0, abs=1e-6)


def test_end_tokens_are_merged_only_where_they_differ_and_refused_where_the_student_lacks_one(
    bench, tiny_model, tmp_path
):
    student = ModelConfig(name=str(tiny_model))
    assert check_teacher(str(bench.teacher), student, SEQ_LEN) == []
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, OTHER_END]}))
    assert check_teacher(str(other), student, SEQ_LEN) == [END, OTHER_END]
    assert check_teacher(str(other), ModelConfig(name=str(other)), SEQ_LEN) == []
    tokenizer = load_tokenizer(student)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match=r"ends replies with '<\|done\|>', which the student's tokenizer lacks.*<\|end"):
        check_teacher(str(other), student, SEQ_LEN)
