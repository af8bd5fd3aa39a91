"""What must hold of a finished run, however often it was killed and resumed."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import WeightBroadcastConfig
from prime_rl.launcher.folder import load_spec
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.trainer.rl import train
from tests.integration.reference import load_model
from tests.integration.runs import read_metrics

# So that training on the saved batches again gives the very same weights.
AUDITABLE = [
    "--trainer.scheduler.type",
    "constant",
    "--trainer.keep-batches",
    "100000",
    "--deployment.cpu-threads",
    "1",
]
# Every value changes in float32, where by default no update would be a delta.
DELTAS = ["--weight-broadcast.max-delta-share", "1"]
TOLERANCE = 1e-4  # of a logprob


def audit(folder):
    """Returns the largest error of a logprob, and the least by which a neighbouring version's weights miss."""
    config = load_config(RLConfig, ["@", str(folder.config)])
    batches = [read_batch(folder.batch(step)) for step in range(1, config.max_steps + 1)]
    assert_each_step_and_eval_once(config, read_metrics(folder.path))
    assert_fresh_and_distinct(config.orchestrator, batches)
    with tempfile.TemporaryDirectory() as scratch:
        return assert_sampled_by_their_versions(config.orchestrator, batches, train_again(config, folder, scratch))


def assert_each_step_and_eval_once(config, lines):
    steps, evals = list(range(1, config.max_steps + 1)), config.orchestrator.eval
    assert [line["step"] for line in lines] == steps, "a step is missing or repeated"
    evaluated = [0 for line in lines if "eval/initial/reward/mean" in line]
    evaluated += [line["step"] for line in lines if "eval/reward/mean" in line]
    due = [step for step in [0, *steps] if evals.due(step, config.max_steps)]
    assert evaluated == due, f"there are evals of {evaluated}, and should be of {due}"


def assert_fresh_and_distinct(config, batches):
    plays_ahead = config.concurrency.spare_groups or config.concurrency.is_continuous
    limit = config.max_off_policy_steps if plays_ahead else config.lag
    uses = defaultdict(set)
    for batch in batches:
        for rollout in batch.rollouts:
            assert 0 <= batch.staleness(rollout) <= limit, f"step {batch.step} has version {rollout.policy_version}"
            uses[rollout.token_ids[: rollout.sampled.argmax()].tobytes()].add((batch.step, rollout.group))
    twice = [sorted(groups) for groups in uses.values() if len(groups) > 1]
    assert not twice, f"prompts were trained on twice, in these steps and groups: {twice}"


def train_again(config, folder, scratch):
    """The folder of each version's weights, from one unbroken pass over the run's batches."""
    again, model = RunFolder(Path(scratch)), load_spec(folder).model
    run = Run(again, model, config.max_steps, config.seq_len, config.seed, keep_broadcasts=config.max_steps)
    run = replace(run, broadcast=WeightBroadcastConfig(max_delta_share=0))
    threads = torch.get_num_threads()
    torch.set_num_threads(config.deployment.cpu_threads)
    try:
        train(config.trainer.model_copy(update={"batches_from": folder.path}), run)
    finally:
        torch.set_num_threads(threads)
    final, unbroken = (load_file(each.weights / "model.safetensors") for each in (folder, again))
    torch.testing.assert_close(final, unbroken, rtol=0, atol=0)
    return [model.name, *map(again.broadcast, range(1, config.max_steps + 1))]


def assert_sampled_by_their_versions(config, batches, weights):
    """A group that was played ahead may have spanned an update, so only its first token has to be of its version."""
    by_version = defaultdict(list)
    for batch in batches:
        for rollout in batch.rollouts:
            by_version[rollout.policy_version].append((rollout, 1 if batch.staleness(rollout) > config.lag else None))
    largest, least_miss = 0.0, float("inf")
    for version, rollouts in by_version.items():
        error = largest_error(weights[version], rollouts)
        assert error < TOLERANCE, f"the rollouts of version {version} came from other weights: off by {error:.1e}"
        largest = max(largest, error)
        if whole := [(rollout, None) for rollout, checked in rollouts if checked is None][:8]:
            least_miss = min(least_miss, largest_error(weights[version + 1], whole))
    assert TOLERANCE < least_miss < float("inf"), "this check can't tell one version from the next"
    return largest, least_miss


def largest_error(weights, rollouts):
    """Between the sampler's logprobs and transformers', each over the token's mask."""
    sequences = [torch.tensor(rollout.token_ids).long() for rollout, _ in rollouts]
    padded = load_model(weights)(torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)).logits
    errors = []
    for (rollout, checked), tokens, logits in zip(rollouts, sequences, padded, strict=True):
        positions = rollout.sampled.nonzero()[0][:checked]
        for position, mask, logprob in zip(positions, rollout.masks.to_lists(), rollout.logprobs, strict=False):
            row = logits[position - 1] / rollout.temperature
            errors.append(abs(float(row[tokens[position]] - row[mask].logsumexp(0)) - logprob))
    return max(errors)
