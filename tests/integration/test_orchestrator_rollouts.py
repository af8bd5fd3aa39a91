"""What the orchestrator makes of a real server's replies."""

import base64
import io
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import read_batch
from prime_rl.rollouts.fields import FIELDS, TokenField
from prime_rl.run.reports import read_report
from prime_rl.tiny_model import character_tokenizer
from tests.integration.orchestrating import (
    REWARD,
    SAMPLING,
    Reference,
    metrics,
    play,
    probe,
    prompt_of,
    proxy,
    rollouts,
    settings,
)
from tests.integration.servers import GENERATE_ROUTE

UNSCRAMBLE = str(Path(__file__).parents[2] / "examples" / "unscramble.py")


@pytest.fixture(scope="module")
def assert_replays(tiny_model):
    return Reference(tiny_model).assert_replays


@pytest.mark.parametrize(
    "truncation", [{"top_p": 0.9}, {"top_p": 0.9, "top_k": -1}, {"min_p": 0.5}, {"top_k": 5, "temperature": 0.7}]
)
def test_a_batch_holds_what_the_trainer_needs_to_replay_it(tiny_server, tmp_path, assert_replays, truncation):
    batch = rollouts(play(tiny_server, tmp_path, settings(sampling={"max_completion_tokens": 6, **truncation})))
    assert len(batch) == 8
    for rollout in batch:
        assert_replays(rollout)
        assert rollout.masks.counts.max() < 128
        group = [other for other in batch if other.group == rollout.group]
        assert {prompt_of(other) for other in group} == {prompt_of(rollout)}
        assert rollout.advantage == pytest.approx(rollout.reward - np.mean([other.reward for other in group]))


def test_the_report_describes_the_batch(tiny_server, tmp_path):
    folder = play(tiny_server, tmp_path, settings(), max_steps=2)
    batch, report = rollouts(folder, 2), read_report(folder, 2, "orchestrator")
    sizes = SamplingMasks.concat(rollout.masks for rollout in batch).counts
    assert report.metrics[REWARD] == pytest.approx(np.mean([rollout.reward for rollout in batch]))
    assert report.metrics["replay/mask_size/mean"] == pytest.approx(sizes.mean())
    assert report.mask_histogram == Counter(1 << (int(size) - 1).bit_length() for size in sizes)
    assert [token.mask_size for token in report.samples[0].tokens] == batch[0].masks.counts.tolist()
    assert all(token.candidates[0] == token.text for token in report.samples[0].tokens)
    assert report.metrics["inference/agg/generation_tokens"] == len(sizes)
    assert report.metrics["inference/requests"] == 8
    assert 0 < report.metrics["inference/request_time"] < report.metrics["time/model_call"]
    assert report.metrics["inference/agg/prefix_cache_hits"] >= 6 * 16  # a block for all but each group's first


def test_streamed_and_unstreamed_runs_give_the_same_batches(tiny_server, tmp_path):
    whole, streamed, reseeded = (
        rollouts(play(tiny_server, tmp_path / name, settings(client={"stream": name == "streamed"}), seed=seed))
        for name, seed in [("whole", 1), ("streamed", 1), ("reseeded", 2)]
    )
    for one, other in zip(whole, streamed, strict=True):
        assert one.token_ids.tolist() == other.token_ids.tolist()
        assert (one.masks, one.advantage) == (other.masks, other.advantage)
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-5)
    assert set(map(prompt_of, whole)) != set(map(prompt_of, reseeded))


def test_with_replay_off_the_same_tokens_come_and_no_masks_travel(tiny_server, tmp_path):
    replies = []
    with proxy(tiny_server, lambda route, _, reply: route == GENERATE_ROUTE and replies.append(reply)) as between:
        off = play(
            tiny_server, tmp_path / "off", settings(sampling=SAMPLING | {"replay": False}), servers=[between.url]
        )
    on = play(tiny_server, tmp_path / "on", settings())
    assert [r.token_ids.tolist() for r in rollouts(off)] == [r.token_ids.tolist() for r in rollouts(on)]
    assert all(rollout.masks is None for rollout in rollouts(off))
    assert len(replies) == 8
    assert all(reply.count(b'"sampling_mask"') == reply.count(b'"sampling_mask":null') for reply in replies)


def test_a_declared_field_goes_from_the_reply_to_the_batch(tiny_server, tmp_path, monkeypatch):
    def add_field(route, request, reply):
        if route == GENERATE_ROUTE:
            (choice,) = (parsed := json.loads(reply))["choices"]
            np.save(file := io.BytesIO(), 2 * np.int32(choice["token_ids"]))
            choice["doubled"] = base64.b64encode(file.getvalue()).decode()
            return json.dumps(parsed).encode()

    monkeypatch.setitem(FIELDS, "doubled", TokenField("int32"))
    with proxy(tiny_server, add_field) as between:
        batch = rollouts(play(tiny_server, tmp_path, settings(), servers=[between.url]))
    assert [r.fields["doubled"].tolist() for r in batch] == [(2 * r.token_ids[r.sampled]).tolist() for r in batch]


def test_groups_without_signal_count_in_the_reward_and_are_not_trained_on(tiny_server, tmp_path):
    folder = play(tiny_server, tmp_path, settings(probe("flat", "lively")))
    rewards = [rollout.reward for rollout in rollouts(folder)]
    assert len(rewards) == 4
    assert metrics(folder)[REWARD] == pytest.approx(np.mean(rewards + [0.1] * 4))


def test_a_step_is_topped_up_only_until_a_group_has_signal(tiny_server, tmp_path):
    config = settings(probe("flat", name="a", ratio=3), probe(name="b"), batch_size=4)
    folder = play(tiny_server, tmp_path, config)
    assert read_batch(folder.batch(1)).data_position == {"a": 3, "b": 1}
    assert [rollout.source for rollout in rollouts(folder)] == ["b"] * 4
    assert metrics(folder)["train/rollouts"] == 16
    assert metrics(folder)["train/a/reward/mean"] == pytest.approx(0.1)


def test_reverse_text_on_a_random_model_stops_for_want_of_signal(tiny_server, tmp_path):
    source = {"name": "reverse", "env": {"taskset": {"id": "reverse-text", "prompts": {"generate": {"count": 50}}}}}
    with pytest.raises(UserError, match=r"In each of 4 groups all rewards were equal \(mean 0\)"):
        play(tiny_server, tmp_path, settings(source, max_top_ups=1), seq_len=256)


def unscramble(**agent):
    return {"name": "unscramble", "env": {"taskset": {"id": UNSCRAMBLE}, "agent": agent}}


def test_turns_whose_text_tokenizes_otherwise_are_trained_as_sampled(tiny_server, tmp_path, assert_replays):
    folder = play(tiny_server, tmp_path, settings(unscramble()))
    assert metrics(folder)["train/turns/mean"] == 3
    assert len(rollouts(folder)) > 8  # a random model draws ids such as <105>, whose text is five other tokens
    assert sum(len(r.logprobs) for r in rollouts(folder)) == metrics(folder)["inference/agg/generation_tokens"]
    for rollout in rollouts(folder):
        assert_replays(rollout)


def test_prime_qwen3_joins_turns_and_seq_len_cuts_them_with_their_masks(tiny_server, tmp_path, assert_replays):
    tokenizer = character_tokenizer(vocab_size=0)
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", *tags])
    tokenizer.save_pretrained(tmp_path / "qwen3")
    config = settings(unscramble(), renderer={"name": "prime-qwen3"})
    batch = rollouts(play(replace(tiny_server, model=str(tmp_path / "qwen3")), tmp_path, config, seq_len=89))
    # The prompt, a guess, the hint, and as much of the second guess as there is room for.
    assert [False] * 37 + [True] * 6 + [False] * 42 + [True] * 4 in [rollout.sampled.tolist() for rollout in batch]
    for rollout in batch:
        assert len(rollout.token_ids) <= 89
        assert tokenizer.decode(rollout.token_ids).startswith("<|im_start|>user\nUnscramble: ")
        assert_replays(rollout)


def test_the_null_harness_runs_in_a_subprocess(tiny_server, tmp_path):
    source = probe()
    source["env"]["agent"] = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    child, own = (
        rollouts(play(tiny_server, tmp_path / name, settings(source, batch_size=2, group_size=2)))
        for name, source in [("child", source), ("own", probe())]
    )
    assert [(r.token_ids.tolist(), r.masks) for r in child] == [(r.token_ids.tolist(), r.masks) for r in own]


def test_eval_prompts_are_never_trained_on(tiny_server, tmp_path):
    config = settings(
        probe(*"abcdef"), eval={"num_examples": 3, "sampling": {"temperature": 0, "max_completion_tokens": 3}}
    )
    with proxy(tiny_server) as between:
        folder = play(tiny_server, tmp_path, config, max_steps=4, servers=[between.url])
    evaluated = {tuple(sent["token_ids"]) for sent in between.requests if sent["sampling_params"]["temperature"] == 0}
    trained = {prompt_of(rollout) for step in range(1, 5) for rollout in rollouts(folder, step)}
    assert len(evaluated) == len(trained) == 3
    assert not evaluated & trained
    report = read_report(folder, 0, "eval")
    assert report.metrics["eval/probe/reward/mean"] == pytest.approx(np.mean([s.reward for s in report.samples]))
    assert metrics(folder, 2)["inference/requests"] == 8


def test_an_eval_plays_groups_under_each_sampling_and_keys_its_scores_by_task(tiny_server, tmp_path):
    evals = {"num_examples": 3, "group_size": 4, "pass_threshold": 0.5, "samplings": {"greedy": {"temperature": 0}}}
    folders = [play(tiny_server, tmp_path / str(seed), settings(eval=evals), seed=seed) for seed in (0, 1)]
    report, other_seed = (read_report(folder, 0, "eval") for folder in folders)
    (sampled, greedy), (other_sampled, other_greedy) = report.scores, other_seed.scores
    assert (sampled.sampling, greedy.sampling) == ("", "greedy") and greedy == other_greedy
    assert sampled.rewards.keys() == other_sampled.rewards.keys() and sampled != other_sampled
    rewards = np.array(list(sampled.rewards.values()))
    assert rewards.shape == (3, 4) and report.metrics["eval/probe/avg@4"] == pytest.approx(rewards.mean())
    assert report.metrics["eval/probe/pass@4"] == pytest.approx((rewards >= 0.5).any(1).mean())
    assert report.metrics["eval/greedy/probe/avg@1"] == pytest.approx(np.mean(list(greedy.rewards.values())))


@pytest.mark.parametrize("example", [1, 2])
def test_the_environments_in_the_docs_run(tiny_server, tmp_path, example):
    page = (Path(__file__).parents[2] / "docs" / "environments.md").read_text()
    (tmp_path / "mine.py").write_text(page.split("```python\n")[example].split("```")[0])
    source = {"name": "mine", "env": {"taskset": {"id": str(tmp_path / "mine.py")}}}
    assert 0 < metrics(play(tiny_server, tmp_path, settings(source)))["train/mine/reward/mean"] < 1


def test_masks_of_most_of_the_vocabulary_stay_packed_from_stream_to_batch(smollm2_server, tmp_path):
    sampling = {"temperature": 2, "top_p": 0.9999, "top_k": -1, "max_completion_tokens": 4}
    folder = play(smollm2_server, tmp_path, settings(sampling=sampling, batch_size=4, client={"stream": True}))
    masks = SamplingMasks.concat(rollout.masks for rollout in rollouts(folder))
    assert masks.counts.min() > masks.vocab_size / 2
    assert metrics(folder)["replay/wide_fraction"] == 1
    assert metrics(folder)["replay/bytes_per_token"] == pytest.approx(masks.vocab_size / 8, rel=0.01)
