"""Batches sampled from a real model, and the plain way to train on them."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from prime_rl.algorithm import LossInputs, LossOutputs
from prime_rl.configs.shared import ModelConfig
from prime_rl.masks import SamplingMasks
from prime_rl.models.folder import is_of_tower
from prime_rl.rollouts.batch import Batch, Rollout, write_batch
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report
from prime_rl.run.run import Run
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.trainer import RUN_KEYS, Trainer

SEQ_LEN = 64


def plain_model(folder):
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if config.model_type == "qwen3_vl" else AutoModelForCausalLM
    own = {"config": config.text_config} if config.model_type == "gemma3n" else {}
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **own).eval()


def text_weights(model):
    return {name: weight for name, weight in model.named_parameters() if not is_of_tower(name)}


def make_policy(folder, config, dtype="float32", device="cpu", seq_len=SEQ_LEN):
    return Policy(ModelConfig(name=str(folder), dtype=dtype), config, seq_len, Ranks(torch.device(device)))


def make_trainer(folder, config, dtype="float32", device="cpu", seq_len=SEQ_LEN, **more):
    settings = {key: value for key, value in config if key not in {"model", *RUN_KEYS}} | dict(config.model)
    return Trainer(folder, dtype=dtype, device=device, seq_len=seq_len, **settings | more)


def gradients(trainer):
    return {name: master.grad.cpu().clone() for name, master in trainer.policy.master_weights.items()}


def random_sequences(rng, count):
    """Each starts with part of an earlier one, so there are prefixes, repeats and empty ones among them."""
    sequences = [rng.integers(0, 300, rng.integers(1, 20))]
    for _ in range(count - 1):
        stem = sequences[rng.integers(len(sequences))][: rng.integers(0, 30)]
        sequences.append(np.concatenate([stem, rng.integers(0, 300, rng.integers(0, 16))]))
    return sequences


def group_of(prompt_length, answer_lengths):
    """Sequences that share their prompt and nothing after it."""
    return [np.repeat([0, 1 + index], [prompt_length, length]) for index, length in enumerate(answer_lengths)]


@torch.no_grad()
def make_batch(model, step=1, *, replay=True, groups=2, group_size=3, noise=0.0, top_k=6, temperature=0.8):
    """Rollouts that share a system prefix and, in a group, a prompt. Each has a tool token between its sampled ones.

    The tokens are random. Each one's mask is itself and the model's best others, and its logprob is the model's.
    """
    rng, rollouts = np.random.default_rng(step), []
    for group in range(groups):
        prompt = [20, 21, 22, *rng.integers(10, 100, 2 + group)]
        for _ in range(group_size):
            ids = np.array([*prompt, *rng.integers(10, 13, 2), *rng.integers(10, 100, rng.integers(3, 9))], np.int32)
            sampled = np.arange(len(ids)) >= len(prompt)
            sampled[len(prompt) + 2] = False
            logits = model(torch.tensor(ids)[None].long(), use_cache=False).logits[0, :-1][sampled[1:]] / temperature
            masks, logprobs = [], []
            for row, token in zip(logits, ids[sampled].tolist(), strict=True):
                masks.append(sorted({token, *row.topk(int(rng.integers(top_k))).indices.tolist()}))
                logprobs.append(float(row[token] - row[masks[-1]].logsumexp(0)) - noise * rng.exponential())
            packed = SamplingMasks.from_lists(masks, logits.shape[1]) if replay else None
            numbers = {"temperature": temperature, "advantage": rng.normal(), "reward": 0.0, "group": group}
            rollouts.append(
                Rollout(ids, sampled, np.float32(logprobs), packed, policy_version=step - 1, source="test", **numbers)
            )
    return Batch(step, rollouts, {"test": 10 * step})


def make_episodes(model, **options):
    """A batch in which some episodes have several rollouts, far apart, and ratios lie on both sides of 1."""
    batch, rng = make_batch(model, groups=3, group_size=3, **options), np.random.default_rng(0)
    rollouts = []
    for rollout, episode in zip(batch.rollouts, [0, 1, None, 2, 0, 3, 1, 0, None], strict=True):
        if rollout.masks is None:  # as if sampled without truncation
            logprobs = plain_scores(model, rollout)[0].detach().numpy()
            free = np.ones(len(logprobs))
        else:
            logprobs, free = rollout.logprobs, rollout.masks.counts > 1
        noise = free * rng.normal(rng.normal(0, 0.15), 0.4, len(logprobs))
        advantage = rollout.advantage if episode is None else [0.7, -1.1, -0.4, 0.9][episode]
        changes = {"logprobs": np.float32(logprobs + noise), "advantage": advantage, "group": 0, "episode": episode}
        rollouts.append(replace(rollout, **changes))
    return replace(batch, rollouts=rollouts)


def plain_scores(model, rollout):
    """Each sampled token's logprob and entropy, from all its logits."""
    logits = model(torch.tensor(rollout.token_ids)[None].long(), use_cache=False).logits[0] / rollout.temperature
    logprobs, entropies = [], []
    for index, position in enumerate(np.flatnonzero(rollout.sampled)):
        row = logits[position - 1]
        support = row if rollout.masks is None else row[rollout.masks.row(index).tolist()]
        logprobs.append(row[rollout.token_ids[position]] - support.logsumexp(0))
        entropies.append(-(support.softmax(0) * support.log_softmax(0)).sum())
    return torch.stack(logprobs), torch.stack(entropies)


def whole_episode_loss(inputs, scale=1.0):
    """A user's loss, in which each token's gradient depends on the order and the values of all the others."""
    weights = inputs.log_ratio.cumsum(0).sigmoid()
    loss = -scale * (inputs.advantages * weights).sum() - (inputs.entropy.mean() - 1).square()
    metrics = {"length": len(weights), "weight": weights} | ({"long": 1.0} if len(weights) > 14 else {})
    return LossOutputs(loss, metrics)


def plain_episode_loss(logprobs, sampler, entropy, advantage, sizes, config):
    ratio = (logprobs - sampler).exp()
    if config.type == "gspo":
        counted = len(ratio) if config.count_single_ids else max(1, int((sizes > 1).sum()))
        ratio = ((logprobs - sampler).sum() / counted).exp().expand(len(ratio))
    low, high = config.ratio_low, config.ratio_high
    match config.type:
        case "ipo":
            capped = ratio * (config.max_ratio / ratio.detach()).clamp(max=1)
            kept = (logprobs.exp() - sampler.exp()).abs() <= config.max_prob_gap
            loss = (-config.adv_tau * advantage * capped * kept + config.kl_tau * ratio.log() ** 2).sum()
        case "reinforce":
            loss = -advantage * logprobs.sum()
        case "ppo" | "gspo":
            loss = -torch.minimum(advantage * ratio, advantage * ratio.clamp(low, high)).sum()
        case "cispo":
            loss = -advantage * (ratio.detach().clamp(low, high) * logprobs).sum()
        case "icepop":
            loss = -advantage * ratio[(low <= ratio) & (ratio <= high)].sum()
        case "custom":
            inputs = LossInputs(logprobs, sampler, None, torch.full_like(sampler, advantage), sizes > 0, entropy)
            loss = whole_episode_loss(inputs, **config.kwargs).loss
    product = (logprobs - sampler).sum().exp()
    kept = (config.sequence_ratio_low or 0) <= product <= (config.sequence_ratio_high or math.inf)
    return (loss - config.entropy_coef * entropy.sum()) * kept


def plain_loss(model, batch, config):
    episodes = defaultdict(list)
    for rollout in batch.rollouts:
        episodes[object() if rollout.episode is None else rollout.episode].append(rollout)
    losses, lengths = [], []
    for parts in episodes.values():
        logprobs, entropy = map(torch.cat, zip(*(plain_scores(model, part) for part in parts), strict=True))
        sampler = torch.tensor(np.concatenate([part.logprobs for part in parts]))
        sizes = [np.full(len(part.logprobs), 2) if part.masks is None else part.masks.counts for part in parts]
        sizes = torch.tensor(np.concatenate(sizes))
        losses.append(plain_episode_loss(logprobs, sampler, entropy, parts[0].advantage, sizes, config))
        lengths.append(len(logprobs))
    if (config.average or ("sequence" if config.type == "gspo" else "token")) == "sequence":
        return (torch.stack(losses) / torch.tensor(lengths)).mean()
    return sum(losses) / sum(lengths)


CUSTOM = {"type": "custom", "import_path": "tests.trainer_cases.whole_episode_loss", "kwargs": {"scale": 2.0}}
# With bounds that the ratios of `make_episodes` lie on both sides of.
LOSS_CASES = {
    "ipo": {"eps": 0.002, "max_importance_ratio": 1.3, "adv_tau": 0.5, "kl_tau": 0.2},
    "reinforce": {"type": "reinforce"},
    "ppo": {"type": "ppo", "ratio_high": 1.3},
    "cispo": {"type": "cispo", "ratio_low": 0.7, "ratio_high": 1.3},
    "icepop": {"type": "icepop", "ratio_low": 0.7, "ratio_high": 1.3},
    "gspo": {"type": "gspo", "ratio_low": 0.95, "ratio_high": 1.05, "count_single_ids": True},
    "gspo by token": {
        "type": "gspo",
        "ratio_low": 0.95,
        "ratio_high": 1.05,
        "count_single_ids": False,
        "average": "token",
    },
    "dropped sequences": {"sequence_ratio_low": 0.4, "sequence_ratio_high": 2.5, "entropy_coef": 0.3},
    "ppo by sequence": {"type": "ppo", "average": "sequence"},
    "entropy alone": {"adv_tau": 0, "entropy_coef": 1},
    "custom": CUSTOM,
    "custom with the rest": {**CUSTOM, "average": "sequence", "sequence_ratio_high": 1.5, "entropy_coef": 0.3},
}


def assert_same_gradients(actual, model, tolerance=1e-4, dtype="float32"):
    """Each weight's error, against the size of its own gradient.

    A gradient that is zero in exact arithmetic, such as that of an attention key's bias, holds only the rounding
    errors of the others, and must stay as small as those. In bfloat16 a small gradient may have twice the
    tolerance: transformers' own backward pass is off by 2.3% there.
    """
    expected = {name: weight.grad for name, weight in text_weights(model).items()}
    largest = max(gradient.norm() for gradient in expected.values() if gradient is not None)
    assert largest > 0 and actual.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is None or gradient.norm() < 1e-9 * largest:
            assert actual[name].norm() <= 1e-9 * largest, name
        else:
            size = min(2 * gradient.norm(), largest) if dtype == "bfloat16" else gradient.norm()
            assert (actual[name] - gradient).norm() <= tolerance * size, name


def assert_trains_as_plain(folder, batch, config, tolerance=1e-4, dtype="float32", **options):
    trainer, model = make_trainer(folder, config, dtype, **options), plain_model(folder)
    metrics = trainer.forward_backward(batch)
    loss = plain_loss(model, batch, config.loss)
    loss.backward()
    assert abs(metrics["loss/mean"] - loss.item()) <= tolerance * max(1, abs(loss.item()))
    assert_same_gradients(gradients(trainer), model, tolerance, dtype)
    return metrics


def make_run(path, model_folder, batches=(), dtype="float32", **settings):
    folder = RunFolder(path)
    for batch in batches:
        write_batch(folder.batch(batch.step), batch)
    settings = {"max_steps": len(batches), "seq_len": SEQ_LEN, "wait_timeout_s": 60, "id": "abc", **settings}
    return Run(folder, ModelConfig(name=str(model_folder), dtype=dtype), **settings)


def bytes_read():
    """By this thread, so far."""
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def metrics_of(run, step):
    return read_report(run.folder, step, "trainer").metrics


def chat(*contents):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": "Go."}, *turns]
