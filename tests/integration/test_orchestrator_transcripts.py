"""The transcripts of rollouts that a real server sampled and verifiers scored."""

from collections import Counter

import pytest

from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.tiny_model import character_tokenizer
from tests.integration.orchestrating import SAMPLING, metrics, play, probe, rollouts, settings


def test_every_rollout_has_a_transcript_that_agrees_with_the_batch(tiny_server, tmp_path):
    evals = {"num_examples": 2, "sampling": SAMPLING, "samplings": {"hot": {"temperature": 2}}}
    evals["source"] = [probe("held", "out", name="unseen")]
    config = settings(probe("one", "two", "flat", "raise"), batch_size=16, eval=evals)
    folder = play(tiny_server, tmp_path, config)
    played, batch = read_transcripts(folder.transcript(1)), rollouts(folder)
    fates = Counter((each.task["prompt"], each.dropped, each.episode is not None) for each in played)
    assert fates == {
        ("one", None, True): 4,
        ("two", None, True): 4,
        ("flat", None, False): 4,
        ("raise", "error", False): 4,
    }
    assert all([message["role"] for message in each.messages] == ["user", "assistant"] for each in played)
    assert {each.advantage for each in played if each.task["prompt"] == "flat"} == {0}
    assert all("the reward broke" in each.detail and each.policy_version == 0 for each in played if each.dropped)
    assert all(1 <= each.output_tokens <= 6 for each in played)
    cut_off = [each.finish_reason == "length" for each in played if not each.dropped]
    assert sum(cut_off) / 12 == metrics(folder)["train/truncated_fraction"]

    in_batch, tokenizer = {each.episode: each for each in played}, character_tokenizer(128)
    for rollout in batch:
        its, sampled = in_batch[rollout.episode], rollout.token_ids[rollout.sampled]
        assert (its.group, its.advantage, its.output_tokens) == (rollout.group, rollout.advantage, len(sampled))
        assert its.rewards == {"letters": rollout.reward, "only_logged": 1} and its.reward == rollout.reward
        assert its.messages[-1]["content"].strip() == tokenizer.decode(sampled, skip_special_tokens=True).strip()

    scored = read_transcripts(folder.transcript(0, is_eval=True))
    assert Counter((each.source, each.sampling, each.advantage) for each in scored) == {
        ("unseen", "", None): 2,
        ("unseen", "hot", None): 2,
    }


@pytest.mark.parametrize(
    ("prompt", "cause", "shown"),
    [
        ("flat", "nothing to learn", "letters 0.1"),
        ("raise", "Too many.*max_failed_fraction.*the reward broke", "DROPPED as error"),
    ],
)
def test_a_run_that_stops_leaves_its_transcripts_and_shows_a_few(tiny_server, tmp_path, prompt, cause, shown):
    with pytest.raises(UserError, match=cause) as stop:
        play(tiny_server, tmp_path, settings(probe(prompt), max_top_ups=1))
    played, lines = read_transcripts(RunFolder(tmp_path).transcript(1)), str(stop.value).splitlines()
    assert len(played) >= 5 and f"3 of its {len(played)} rollouts:" in lines
    assert sum(shown in line for line in lines) == sum(line.endswith(f'"{prompt}"') for line in lines) == 3
    assert lines[-1] == f"To read them all: uv run rollouts {tmp_path} --step 1"
