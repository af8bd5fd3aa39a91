"""Users' environments: rewards that fail or hang, harnesses with settings of their own, and retries."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from prime_rl.entrypoints import rollouts as rollouts_command
from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.tiny_model import character_tokenizer
from tests.integration.orchestrating import metrics, play, probe, prompt_of, proxy, rollouts, settings
from tests.integration.runs import survivors
from tests.integration.servers import GENERATE_ROUTE

SETTINGS = str(Path(__file__).with_name("settings_taskset.py"))
TOOLS = Path(__file__).with_name("tool_taskset.py")
UNSCRAMBLE = str(Path(__file__).parents[2] / "examples" / "unscramble.py")
TOKENIZER = character_tokenizer(128)


def drops(folder):
    return {name.split("/")[-1]: count for name, count in metrics(folder).items() if "/dropped/" in name and count}


def by_prompt(folder):
    found = {}
    for rollout in rollouts(folder):
        prompt = TOKENIZER.decode(prompt_of(rollout), skip_special_tokens=True)
        found.setdefault(prompt, []).append((rollout.token_ids.tolist(), rollout.advantage))
    return found


@pytest.mark.parametrize(
    ("faults", "expected", "workers", "limit_s"),
    [
        (["raise", "nan", "half a character", "await@", "thread@", "async retry@"], {"error": 6, "timeout": 6}, 1, 1),
        (["regex@", "power", "retry@", "block@"], {"timeout": 8}, 2, 2),
        (["native@", "regex in a thread", "exit@"], {"timeout": 4, "error": 2}, 1, 2),
    ],
    ids=["awaiting", "blocking", "deaf to signals"],
)
def test_a_bad_reward_drops_only_its_own_rollouts_and_its_processes_end(
    tiny_server, tmp_path, monkeypatch, faults, expected, workers, limit_s
):
    (pids := tmp_path / "pids").mkdir()
    monkeypatch.setenv("PROBE_PIDS", str(pids))
    size, before = {"batch_size": 2 * (len(faults) + 3), "group_size": 2}, psutil.Process().children(recursive=True)
    limits = {"env_timeout_s": limit_s, "max_failed_fraction": 0.7, "concurrency": {"env_workers": workers}}
    config = settings(probe(*faults, *"abc"), **size, **limits)
    folder = play(tiny_server, tmp_path / "faulty", config)
    assert drops(folder) == expected
    for each in read_transcripts(folder.transcript(1)):  # even if the worker was lost
        assert [message["role"] for message in each.messages] == ["user", "assistant"]
        assert each.finish_reason and each.policy_version == 0
    clean = play(tiny_server, tmp_path / "clean", settings(probe(*["flat"] * len(faults), *"abc"), **size))
    assert by_prompt(folder) == by_prompt(clean) and by_prompt(clean).keys() == set("abc")
    started = [int(path.name) for path in pids.iterdir()]
    assert len(started) >= 2 * sum(fault.endswith("@") for fault in faults)
    left = {*psutil.Process().children(recursive=True), *map(psutil.Process, filter(psutil.pid_exists, started))}
    assert not survivors(left - set(before), timeout_s=5)


def test_workers_share_the_groups_evenly_and_change_no_result(tiny_server, tmp_path, monkeypatch):
    source, size = probe("nan", *"abcde"), {"batch_size": 18, "group_size": 3}
    one = play(tiny_server, tmp_path / "one", settings(source, **size))
    monkeypatch.setenv("PROBE_WORKERS", str(tmp_path / "noted"))
    np.random.seed(0)  # a fork inherits it
    three = play(tiny_server, tmp_path / "three", settings(source, **size, concurrency={"env_workers": 3}))
    assert three.transcript(1).read_bytes() == one.transcript(1).read_bytes()
    assert by_prompt(three) == by_prompt(one) and [r.masks for r in rollouts(three)] == [r.masks for r in rollouts(one)]
    pids, draws, prompts = zip(*map(str.split, (tmp_path / "noted").read_text().splitlines()), strict=True)
    assert sorted(map(pids.count, set(pids))) == [6, 6, 6]
    assert len(set(zip(pids, prompts, strict=True))) == 6  # no group was split
    assert len(set(draws)) == 18


def test_slow_rewards_that_block_in_turn_are_not_taken_for_a_hang(tiny_server, tmp_path):
    assert not drops(play(tiny_server, tmp_path, settings(probe("slow"), env_timeout_s=1)))  # 8 x 0.3 s


def test_a_worker_that_ends_runs_its_exit_hooks_and_flushes_its_files(tiny_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_LOG", str(tmp_path / "log"))
    with (tmp_path / "early").open("w") as early:  # what it holds at the fork must not be written twice
        early.write("once")
        monkeypatch.setattr(sys, "stdout", early)
        play(tiny_server, tmp_path, settings(probe("write")))
    assert (tmp_path / "log").read_text() == ".!" * 8
    assert (tmp_path / "early").read_text() == "once" + "-" * 8


def test_a_reward_of_none_is_dropped_and_is_not_in_the_baseline(tiny_server, tmp_path):
    folder = play(tiny_server, tmp_path, settings(probe("none"), group_size=8))
    assert drops(folder) == {"no_reward": 5}
    parts = [metrics(folder)[f"train/probe/rewards/{name}/mean"] for name in ("letters", "only_logged")]
    assert parts == pytest.approx([14 / 3, 1])
    assert sorted(rollout.reward for rollout in rollouts(folder)) == [2, 6, 6]
    assert [rollout.reward - rollout.advantage for rollout in rollouts(folder)] == pytest.approx([14 / 3] * 3)


def test_the_failed_share_is_of_all_the_rounds_of_a_step(tiny_server, tmp_path):
    config = settings(probe("flaky", name="a", ratio=3), probe(name="b"), batch_size=4)
    assert drops(play(tiny_server, tmp_path, config)) == {"error": 3}  # of 16, where one round allows 2


def test_prompts_too_long_for_seq_len_are_counted_and_never_cut(tiny_server, tmp_path):
    folder = play(tiny_server, tmp_path, settings(probe("short", "long" * 40)))
    assert drops(folder) == {"too_long": 4}
    unanswered = [each for each in read_transcripts(folder.transcript(1)) if each.dropped]
    assert [(each.messages, each.finish_reason) for each in unanswered] == [
        ([{"role": "user", "content": "long" * 40}], None)
    ] * 4
    assert {rollout.sampled.argmax() for rollout in rollouts(folder)} == {len("short") + 3}
    with pytest.raises(UserError, match=r"1 of 1 prompts .* The longest has 163 tokens"):
        play(tiny_server, tmp_path / "all", settings(probe("long" * 40)))


def test_an_episode_that_seq_len_ends_between_turns_is_truncated(tiny_server, tmp_path):
    def end_by_itself(route, request, reply):
        return reply.replace(b'"length"', b'"stop"')

    config = settings({"name": "game", "env": {"taskset": {"id": UNSCRAMBLE}}})
    with proxy(tiny_server, end_by_itself) as between:
        cramped, roomy = (
            metrics(play(tiny_server, tmp_path / str(seq_len), config, seq_len=seq_len, servers=[between.url]))
            for seq_len in (40, 256)
        )
    assert (cramped["train/turns/mean"], cramped["train/truncated_fraction"]) == (1, 1)
    assert (roomy["train/turns/mean"], roomy["train/truncated_fraction"]) == (3, 0)


@pytest.mark.parametrize("retries", ["episode", "agent", None])
def test_an_episode_whose_rerun_succeeds_is_kept(tiny_server, tmp_path, retries):
    def fail_once(route, request, reply):
        if route == GENERATE_ROUTE and request["request_id"] == "probe-1-2-1":
            return json.dumps({"error": {"message": "not now"}}).encode()

    source, once = probe(), {"retries": {"max_retries": 1}}
    source["env"] |= {"episode": once, "agent": {"agent": once}, None: {}}[retries]
    with proxy(tiny_server, fail_once) as between:
        folder = play(tiny_server, tmp_path, settings(source), servers=[between.url])
    assert (len(rollouts(folder)), drops(folder)) == ((8, {}) if retries else (7, {"error": 1}))


def sending(tmp_path, **sends):
    return {"name": "sending", "env": {"taskset": {"id": SETTINGS, "sends": sends, "notes": str(tmp_path / "notes")}}}


def test_a_harness_may_set_stop_and_lower_max_tokens(tiny_server, tmp_path):
    stop = list("aeiouAEIOU")
    source = sending(tmp_path, stop=stop, max_tokens=9, presence_penalty=0, response_format={"type": "text"})
    config = settings(source, sampling={"top_p": 0.9, "max_completion_tokens": 50}, batch_size=64, group_size=32)
    folder = play(tiny_server, tmp_path, config)
    given = [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]
    stopped = 0
    for rollout in rollouts(folder):
        *said, last = (TOKENIZER.decode([token]) for token in rollout.token_ids[rollout.sampled])
        prompt = TOKENIZER.decode(prompt_of(rollout), skip_special_tokens=True)
        assert len(said) < 9 and not set(said) & set(stop)
        if last in stop and said and not any(text.startswith("<|") for text in said):
            stopped += 1
            assert [prompt, "".join(said).strip()] in [[asked, (text or "").strip()] for asked, text in given]
    assert len({asked for asked, _ in given}) == 2 and stopped
    folder = play(tiny_server, tmp_path / "short", settings(sending(tmp_path, max_tokens=2)))
    assert max(len(rollout.logprobs) for rollout in rollouts(folder)) == 2


def test_a_harness_that_asks_for_what_cannot_be_replayed_stops_the_run(tiny_server, tmp_path):
    with pytest.raises(UserError, match=r"The harness sends frequency_penalty = 0\.5"):
        play(tiny_server, tmp_path, settings(sending(tmp_path, frequency_penalty=0.5)))


def test_a_tool_call_runs_on_a_real_tool_server_and_a_malformed_one_is_counted(tiny_server, tmp_path, capsys):
    tokenizer = character_tokenizer(vocab_size=0)
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", *tags])
    tokenizer.save_pretrained(tmp_path / "qwen3")
    calls = {"tools-0-0-1": '{"name": "add", "arguments": {"a": 20, "b": 22}}', "tools-0-1-1": '{"name": "add", '}

    def speak(route, request, reply):  # a random model would never call a tool
        if route == GENERATE_ROUTE:
            name, (choice,) = request["request_id"], (parsed := json.loads(reply))["choices"]
            said = f"<tool_call>\n{calls[name]}\n</tool_call>" if name in calls else "42"
            choice |= {"token_ids": tokenizer.encode(f"{said}<|im_end|>"), "finish_reason": "stop"}
            choice["logprobs"] = {"content": [{"logprob": -1.0}] * len(choice["token_ids"])}
            return json.dumps(parsed).encode()

    source = {"name": "tools", "env": {"taskset": {"id": str(TOOLS)}}}
    options = {"batch_size": 2, "group_size": 2, "renderer": {"name": "qwen3"}}
    with proxy(tiny_server, speak) as between:
        server, config = replace(tiny_server, model=str(tmp_path / "qwen3")), settings(source, sampling={}, **options)
        folder = play(server, tmp_path, config, seq_len=2048, servers=[between.url])
    assert ["The sum is 42." in tokenizer.decode(r.token_ids[~r.sampled]) for r in rollouts(folder)] == [True, False]
    assert metrics(folder)["train/malformed_tool_calls"] == 1
    rollouts_command.run(rollouts_command.parser().parse_args([str(folder.path)]))
    printed = " ".join(capsys.readouterr().out.split())
    assert 'calls "add({"a": 20, "b": 22})" tool "The sum is 42." assistant "42"' in printed
    assert printed.count("malformed tool calls 1") == 1
