"""A table and reward functions, played on a real server."""

from pathlib import Path

import numpy as np
import pytest

from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.tiny_model import character_tokenizer
from tests.integration.orchestrating import SAMPLING, metrics, play, prompt_of, rollouts, settings

FILE = Path(__file__).with_name("table_rewards.py")
TOKENIZER = character_tokenizer(128)


def table(folder, *prompts, **data):
    (path := folder / "rows.csv").write_text("prompt,scale\n" + "".join(f"{prompt},02\n" for prompt in prompts))
    rewards = [f"{FILE}:letters", {"function": f"{FILE}:tokens", "weight": 0.5}]
    return {"data": {"path": path, **data}, "rewards": rewards}


def test_a_group_is_scored_in_one_call_and_each_reward_is_a_metric(tiny_server, tmp_path):
    evals, concurrency = {"sampling": SAMPLING, "group_size": 2}, {"env_workers": 2}
    config = settings(table(tmp_path, *"abcdef", eval_fraction=0.4), eval=evals, concurrency=concurrency)
    folder, parts = play(tiny_server, tmp_path / "run", config), []
    for rollout in rollouts(folder):
        reply = rollout.token_ids[rollout.sampled]
        parts.append(2 * (sum(map(ord, TOKENIZER.decode(reply, skip_special_tokens=True))) % 1009) / 1009)
        assert rollout.reward == pytest.approx(parts[-1] + len(reply) / 2)
    train, evaluated = metrics(folder), metrics(folder, 0, "eval")
    found = [train[f"train/rows/rewards/letters/{name}"] for name in ("mean", "std")]
    assert len(parts) == 8 and found == pytest.approx([np.mean(parts), np.std(parts)])
    assert (train["train/rows/logged/group_size"], evaluated["eval/rows/logged/group_size"]) == (4, 2)
    letters, tokens = (evaluated[f"eval/rows/rewards/{name}/mean"] for name in ("letters", "tokens"))
    assert evaluated["eval/reward/mean"] == pytest.approx(letters + tokens / 2)
    for each in read_transcripts(folder.transcript(1)):
        assert each.task == {"prompt": each.messages[0]["content"], "scale": "02"}
        assert [message["role"] for message in each.messages] == ["user", "assistant"]


def test_a_reward_that_fails_or_hangs_drops_only_its_own_group(tiny_server, tmp_path, caplog):
    source = table(tmp_path, "raise", "nan", "await", "block", "exit", "a", "b", eval_fraction=0)
    config = settings(source, batch_size=21, group_size=3, env_timeout_s=1, max_failed_fraction=0.7)
    folder = play(tiny_server, tmp_path / "run", config)
    assert [metrics(folder)[f"train/dropped/{reason}"] for reason in ("error", "timeout")] == [7, 6]
    trained = [TOKENIZER.decode(prompt_of(rollout), skip_special_tokens=True) for rollout in rollouts(folder)]
    assert sorted(trained) == [*"aaabbb", "nan", "nan"]
    assert "rows.csv, line" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("raise", r"max_failed_fraction.*tokens` failed on .*rows\.csv, line 2: ZeroDivisionError"),
        ("short", r"tokens` must return a list of 4 numbers for .*rows\.csv, line 2.*returned 3"),
    ],
)
def test_a_reward_that_cannot_work_stops_the_run(tiny_server, tmp_path, prompt, complaint):
    with pytest.raises(UserError, match=complaint):
        play(tiny_server, tmp_path / "run", settings(table(tmp_path, prompt)))
