"""The files of transcripts, and the `rollouts` command."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from prime_rl.entrypoints import rollouts as command
from prime_rl.errors import UserError
from prime_rl.launcher.resume import rewind
from prime_rl.monitors.wandb_metrics import sample_tables
from prime_rl.rollouts.transcripts import (
    MAX_TEXT_CHARS,
    Transcript,
    read_transcripts,
    salvage_transcripts,
    sample,
    write_transcripts,
)
from prime_rl.run.folder import RunFolder, TranscriptFiles, stored_transcripts
from prime_rl.run.reports import write_report

STORED = Path(__file__).parents[2] / "stored"


def transcript(reply, reward=None, group=0, source="sums", **fields):
    messages = [{"role": "user", "content": "5 + 7?"}, {"role": "assistant", "content": reply}]
    task = {"prompt": "5 + 7?", "answer": 12}
    return Transcript(source=source, group=group, messages=messages, task=task, reward=reward, **fields)


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    write_report(folder, 1, "orchestrator", {})
    write_transcripts(folder.transcript(2), [transcript("Old", 0.7), transcript("cut", 0.1, finish_reason="length")])
    newest = [
        transcript("middle", 0.5, group=1, malformed_tool_calls=1),
        transcript("lost", group=1, dropped="error", detail="ZeroDivisionError"),
        transcript("top", 1, group=2, source="other"),
        transcript("bottom", -1, group=2, source="other"),
    ]
    write_transcripts(folder.transcript(10), newest)
    write_transcripts(folder.transcript(0, is_eval=True), [transcript("before", 0)])
    write_transcripts(folder.transcript(10, is_eval=True), [transcript("after", 1)])
    return folder


@pytest.fixture
def rollouts(capsys):
    def printed(path, flags=""):
        command.run(command.parser().parse_args([str(path), *flags.split()]))
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    ("flags", "replies"),
    [
        ("", "middle lost top bottom"),
        ("--step 2", "Old cut"),
        ("--step 1-5 --worst", "cut Old"),
        ("--worst", "bottom middle top lost"),
        ("--step all --best --limit 3", "top Old middle"),
        ("--source other --limit 1", "top"),
        ("--group 0", "Old cut"),
        ("--text oLD", "Old"),
        ("--text zerodivision", "lost"),
        ("--text assistant", ""),
        ("--dropped", "lost"),
        ("--truncated", "cut"),
        ("--malformed", "middle"),
        ("--eval", "after"),
        ("--step 0", "before"),
    ],
)
def test_the_flags_choose_and_order_the_same_rollouts_as_text_and_as_json(folder, rollouts, flags, replies):
    lines = rollouts(folder.path, f"{flags} --json").splitlines()
    assert [json.loads(line)["messages"][1]["content"] for line in lines] == replies.split()
    lines = rollouts(folder.path, flags).splitlines()
    assert [line.split('"')[1] for line in lines if line.startswith("    assistant")] == replies.split()
    assert ("There are more" in lines[-1]) == ("--limit" in flags)


def test_the_text_shows_what_a_reward_function_saw(folder, rollouts):
    played = [
        transcript(" 12\n", 0.2, rewards={"correct": 0, "short": 1, "other": None}, advantage=-0.5, policy_version=3),
        transcript("\u200bI think\n12\xa0", 1.2, detail="no signal", finish_reason="length", output_tokens=9),
    ]
    write_transcripts(folder.transcript(11), played)
    assert rollouts(folder.path).splitlines() == [
        "== Step 11, group 0, source sums",
        "    field      answer = 12",
        '    user       "5 + 7?"',
        "",
        "  reward 0.2 (correct 0, short 1, other none)  advantage -0.5  policy 3",
        '    assistant  " 12\\n"',
        "",
        "  reward 1.2  9 tokens  CUT OFF  left out, no signal",
        '    assistant  "\\u200bI think',
        '               | 12\\xa0"',
        "",
        "2 rollouts from step 11.",
    ]


@pytest.mark.parametrize("flags", ["", "--json"])
def test_no_text_of_a_model_or_a_task_can_drive_the_terminal_or_forge_a_line(folder, rollouts, flags):
    text = "a\x1b[2J\x9b\r\u202e[red]\n== Step 9"
    call = {"function": {"name": text, "arguments": text}}
    message = {"role": "assistant", "content": [{"text": text}], "reasoning_content": text, "tool_calls": [call]}
    fields = dict.fromkeys(("source", "dropped", "detail", "agent", "sampling"), text)
    forged = Transcript(group=0, messages=[message, {"role": text}], task={text: text}, rewards={text: 1}, **fields)
    write_transcripts(folder.transcript(11), [forged])
    lines = rollouts(folder.path, flags).split("\n")
    assert all(line.isprintable() and not line.startswith("== Step 9") for line in lines)
    assert "[red]" in lines[0]


@pytest.mark.parametrize(
    ("place", "flags", "complaint"),
    [
        ("run", "--step 1", "deleted to keep within `orchestrator.transcripts.max_bytes`.* It has steps 2 to 10"),
        ("run", "--step 11", "no transcripts of step 11. It has steps 2 to 10"),
        ("run", "--step 2 --eval", "the eval of step 2. It has evals of steps 0, 10"),
        ("run", "--source sum", "no source 'sum' in step 10, only: other, sums"),
        (".", "", "Give one of them: .*run"),
        ("nowhere", "", "is not a folder"),
        ("run/reports", "", "not a run's folder"),
        (STORED / "v1", "", "from a version that wrote none"),
    ],
)
def test_what_is_missing_is_explained(folder, rollouts, place, flags, complaint):
    with pytest.raises(UserError, match=complaint):
        rollouts(folder.path.parent / place, flags)


@pytest.mark.parametrize(("content", "complaint"), [(b'{"format_version": 3}\n', "newer"), (b'{"\xff', "step_2.jsonl")])
def test_a_file_that_cannot_be_read_is_named_and_a_search_goes_on(folder, rollouts, content, complaint):
    folder.transcript(2).write_bytes(content)
    with pytest.raises(UserError, match=complaint):
        rollouts(folder.path, "--step 2")
    assert '"top"' in rollouts(folder.path, "--text top")


def test_the_command_is_light_and_ends_quietly_when_its_reader_has_gone(folder):
    write_transcripts(folder.transcript(11), [transcript("é" * 1000)] * 1000)
    words = [sys.executable, "-X", "importtime", "-m", command.__name__, folder.path]
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    with (folder.path / "errors").open("w+") as errors:
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, env=env) as process:
            assert b"\\xe9" in process.stdout.read(500)
            process.stdout.close()
        errors.seek(0)
        imports = errors.read().splitlines()
    assert process.returncode == -signal.SIGPIPE
    assert all(line.startswith("import time:") for line in imports)
    assert not {line.rpartition(" ")[2] for line in imports} & {"torch", "transformers", "verifiers", "wandb"}


def test_stored_transcripts_open_whole(rollouts):
    """Those of real runs in format version 1. Every release must open them."""
    folder = RunFolder(STORED / "transcripts_v1")
    assert stored_transcripts(folder) == [(0, True), (1, False), (3, False)]
    for step, is_eval in stored_transcripts(folder):
        written = folder.transcript(step, is_eval=is_eval).read_text().splitlines()
        read = rollouts(folder.path, f"--step {step} --json").splitlines()
        assert all(json.loads(old).items() <= json.loads(new).items() for old, new in zip(written, read, strict=True))


def test_stored_transcripts_of_version_2_open_with_each_row_and_prompt(rollouts):
    """Those of real runs. Every release must open them."""
    folder = RunFolder(STORED / "transcripts_v2")
    played = read_transcripts(folder.transcript(1))
    assert [(each.task["prompt"], each.messages[0]["content"], len(each.messages)) for each in played] == [
        *[("Slip.", "Slip.", 2)] * 4,
        *[("Add.", "Add.", 4)] * 4,
    ]
    scored = read_transcripts(folder.transcript(0, is_eval=True))
    assert [each.sampling for each in scored] == [""] * 6 + ["greedy"] * 3
    assert all(each.messages[0]["content"] == f"Count to {each.task['answer']}." for each in scored)
    for step, is_eval in stored_transcripts(folder):
        written = folder.transcript(step, is_eval=is_eval).read_text().splitlines()
        read = rollouts(folder.path, f"--step {step} --json").splitlines()
        for old, new in zip(map(json.loads, written), map(json.loads, read), strict=True):
            assert new["messages"][old.pop("shared_messages", 0) :] == old.pop("messages")
            assert (old.pop("shared_task", False) or "task" in old) and old.items() <= new.items()


def test_stored_transcripts_keep_what_was_logged_and_the_advantages_of_turns():
    (stored,) = read_transcripts(STORED / "extra_v2.jsonl")
    assert (stored.extra, stored.turn_advantages) == ({"reason": "Too wordy."}, [0.5, -1.0])


def test_what_is_written_is_read_back_whatever_a_groups_rollouts_share(tmp_path):
    rng, path = random.Random(0), tmp_path / "step.jsonl"

    def made_up():
        roles = rng.choices(["system", "user", "user", "assistant", "tool"], k=rng.randrange(5))
        return Transcript(
            source=rng.choice("ab"),
            sampling=rng.choice(["", "greedy"]),
            group=rng.randrange(2),
            messages=[{"role": role, "content": rng.choice("xxy")} for role in roles],
            task=rng.choice([{}, {"answer": 1}, {"answer": 1}, {"answer": True}]),
            given_replies=rng.randrange(2),
        )

    for _ in range(50):
        write_transcripts(path, played := [made_up() for _ in range(40)])
        assert repr(read_transcripts(path)) == repr(played)


def test_a_row_and_a_prompt_are_stored_once_a_group_and_a_reply_is_never_cut(tmp_path):
    path, reply = tmp_path / "step.jsonl", "r" * (MAX_TEXT_CHARS + 1)
    played = [transcript(text, group=group) for group in (0, 1) for text in ("12", reply, "13")]
    played[2].messages.append({"role": "tool", "content": reply})
    write_transcripts(path, played)
    assert (path.read_text().count('"answer"'), path.read_text().count('"user"')) == (2, 2)
    read = read_transcripts(path)
    assert read[3:] == played[3:] and "[1 characters are left out" in read[2].messages[-1]["content"]

    path.write_bytes(path.read_bytes().partition(b"\n")[2])
    with pytest.raises(UserError, match="a group's first line"):
        read_transcripts(path)
    assert salvage_transcripts(path) == played[3:]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ('{"city": "Москва 😀"}', '{"city": "Москва 😀"}'),
        (json.dumps({"city": "Москва 😀"}), '{"city": "Москва 😀"}'),
        (
            json.dumps({"city": "Москва", "code": '\\u041c\0"\ud83d'}),
            r'{"city": "Москва", "code": "\\u041c\u0000\"\ud83d"}',
        ),
    ],
)
def test_a_tool_calls_arguments_are_shown_and_found_as_written(folder, rollouts, stored, shown):
    played = transcript("")
    played.messages[1]["tool_calls"] = [{"function": {"name": "tide", "arguments": stored}}]
    write_transcripts(folder.transcript(11), [played])
    assert f"tide({shown})" in rollouts(folder.path, "--text москва")


def test_the_example_in_the_docs_is_what_the_command_prints(rollouts):
    page = (STORED.parents[1] / "docs/monitoring.md").read_text()
    flags, printed = re.search(r"\$ uv run rollouts \S+ (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert rollouts(STORED / "transcripts_v1", flags) == printed


def test_a_sample_spans_the_rewards_and_has_a_dropped_rollout():
    played = [*(transcript("", reward) for reward in (3, 0, 4, 1, 2)), *[transcript("", dropped="error")] * 9]
    assert [each.reward for each in sample(played, 4)] == [0, 2, 4, None]
    assert [len(sample(played[:size], 8)) for size in (0, 1, 6, 14)] == [0, 1, 6, 8]


def test_the_folder_keeps_the_newest_files_that_fit_also_across_resumes(tmp_path):
    folder, rng, limit, step = RunFolder(tmp_path), random.Random(0), 1000, 0
    folder.transcripts.mkdir()
    (notes := folder.transcripts / "step_1.notes.jsonl").touch()
    files = TranscriptFiles(folder, limit)

    def sizes():
        return {key: folder.transcript(key[0], is_eval=key[1]).stat().st_size for key in stored_transcripts(folder)}

    for _ in range(300):
        if step > 9 and rng.random() < 0.1:
            rewind(folder, step := step - rng.randrange(4))
            assert all(kept <= step for kept, _ in sizes())
            files = TranscriptFiles(folder, limit := rng.choice([300, 1000, 2000]))
        is_eval = rng.random() < 0.3
        step += not is_eval
        key, size, before = (max(0, step - 2 * is_eval), is_eval), rng.randrange(400), sizes()
        files.add(key[0], b"x" * size, is_eval=is_eval)
        after = sizes()
        gone = before.keys() - after.keys()
        assert after[key] == size and (sum(after.values()) <= limit or len(after) == 1)
        if gone:
            in_turn = sorted(before.keys() - {key}, key=lambda file: (file[1], file == (0, True), file[0]))
            assert gone == set(in_turn[: len(gone)])
            assert sum(after.values()) + before[in_turn[len(gone) - 1]] > limit
    assert notes.exists()


def test_evals_are_deleted_last_and_the_starting_models_last_of_all(tmp_path):
    folder = RunFolder(tmp_path)
    files = TranscriptFiles(folder, 40)
    for step, is_eval in [(0, True), (1, False), (1, True), (2, False), (2, True), (3, False), (4, False)]:
        files.add(step, b"x" * 10, is_eval=is_eval)
    assert stored_transcripts(folder) == [(0, True), (1, True), (2, True), (4, False)]
    files.add(5, b"x" * 30, is_eval=False)
    assert stored_transcripts(folder) == [(0, True), (5, False)]


def test_the_eval_of_a_single_model_has_a_sample_for_wandb(folder):
    job = SimpleNamespace(samples=8, sample_interval=10, start_step=0)
    (row,) = sample_tables(folder, job, {"step": 0})["samples/eval"].data
    assert "before" in row


def test_a_limit_may_be_any_number(folder, rollouts):
    assert "4 rollouts" in rollouts(folder.path, f"--limit {10**30}")
