import asyncio
import re
from dataclasses import replace

import numpy as np
import pytest
import verifiers.v1 as vf

from prime_rl.configs import secrets
from prime_rl.configs.algorithm import CurriculumConfig
from prime_rl.configs.orchestrator import TranscriptsConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.batching import GATED, NO_SIGNAL, Batcher, batch_rollouts
from prime_rl.orchestrator.schedulers import RepeatableScheduler
from prime_rl.orchestrator.transcripts import Transcriber
from prime_rl.rollouts.transcripts import MAX_DETAIL_CHARS, MAX_TEXT_CHARS, read_transcripts
from prime_rl.run.folder import RunFolder
from tests.unit.orchestrator.scripted import (
    CONFIG,
    SOURCE,
    dropped,
    endless_groups,
    episode,
    fill_step,
    run_group_by,
    turn,
)

TASK = vf.Task(vf.TaskData(prompt="?"), vf.TaskConfig())


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def said(reward, version=0, **fields):
    messages = [{"role": "assistant", "content": f"worth {reward}"}]
    return replace(episode(reward, turn([1], [2], version)), messages=messages, rewards={"r": reward}, **fields)


def step(folder, run_member, source=SOURCE, task=TASK, oldest_version=0, max_bytes=2**20, **settings):
    """Returns the batch."""
    config = CONFIG.model_copy(update=settings)

    async def main():
        scheduler = RepeatableScheduler(config, run_group_by(run_member), endless_groups(source, task))
        try:
            with Transcriber(TranscriptsConfig(max_bytes=max_bytes), folder).recording(1, scheduler):
                taken = await fill_step(scheduler, Batcher(config, 1), oldest_version=oldest_version)
            return batch_rollouts(taken)
        finally:
            await scheduler.close()

    return asyncio.run(main())


def test_each_rollout_says_why_it_is_in_the_batch_or_not(folder):
    async def run_member(group, member):
        return [said(member * [4, 0, 1, 4, 6][group.number], version=int(group.number > 0))]

    gates = {"weak": {"type": "advantage_range", "reject_min": -1, "reject_max": 1}}
    step(folder, run_member, replace(SOURCE, curriculum=CurriculumConfig(gates=gates)), oldest_version=1, batch_size=8)
    written = read_transcripts(folder.transcript(1))
    assert [each.dropped for each in written] == ["stale"] * 2 + [None] * 8
    assert (written[1].messages, written[1].rewards, written[1].policy_version) == (said(4).messages, {"r": 4}, 0)
    assert {each.output_tokens for each in written} == {1}
    assert [(each.advantage, each.detail, each.episode) for each in written[3::2]] == [
        (0, NO_SIGNAL, None),
        (0.5, GATED, None),
        (2, "", 1),
        (3, "", 3),
    ]


def test_with_several_agents_each_transcript_finds_its_own_rollout(folder):
    async def run_member(group, member):
        return [said(10 * group.number + member, agent="x"), said(0, agent="idle"), said(-1 - member, agent="y")]

    batch = step(folder, run_member)
    written = [each for each in read_transcripts(folder.transcript(1)) if each.agent != "idle"]
    assert {(t.episode, t.group, t.reward, t.advantage) for t in written} == {
        (r.episode, r.group, r.reward, r.advantage) for r in batch
    }


@pytest.mark.parametrize("reward", [7, None], ids=["scored", "not yet"])
def test_a_stop_keeps_the_episodes_of_groups_that_are_running(folder, reward):
    async def run_member(group, member):
        if (group.number, member) == (0, 1):
            await asyncio.Event().wait()
        return [dropped("error", "\x1b[2J\nerror: forged")] if group.number else [replace(said(7), reward=reward)]

    with pytest.raises(UserError, match="Too many") as stop:
        step(folder, run_member, max_failed_fraction=0.3)
    written = read_transcripts(folder.transcript(1))
    assert [(each.dropped, each.reward) for each in written] == [
        ("unfinished", reward),
        ("error", None),
        ("error", None),
    ]
    shown = str(stop.value).partition("3 of its 3 rollouts:")[2]
    assert '"worth 7"' in shown and "\x1b" not in shown and "\nerror" not in shown


async def flat(group, member):
    return [said(1, out_of_tokens=True)]


def test_with_transcripts_off_a_stop_still_shows_a_few(folder):
    with pytest.raises(UserError, match=r'(?s)4 of 4 were cut off.*"worth 1".*transcripts.max_bytes'):
        step(folder, flat, max_bytes=0, max_top_ups=0)
    assert not folder.transcripts.exists()


def test_few_shot_examples_are_not_shown_as_what_the_model_wrote(folder):
    shown = [("user", "An example?"), ("assistant", "An answer."), ("user", "The question?")]

    async def run_member(group, member):
        group.opening = [{"role": role, "content": content} for role, content in shown]
        return [replace(said(1), messages=[*group.opening, *said(1).messages])]

    with pytest.raises(UserError, match=r'"The question\?"\s+assistant +"worth 1"'):
        step(folder, run_member, max_top_ups=0)
    assert list(map(len, read_transcripts(folder.transcript(1))[0].split())) == [3, 1]


def test_transcripts_that_cannot_be_written_do_not_hide_why_the_run_stops(folder):
    folder.transcripts.touch()
    with pytest.raises(UserError, match=r"(?s)nothing to learn.*Can't write"):
        step(folder, flat, max_top_ups=0)


def test_a_task_may_hold_what_json_cannot(folder):
    class Data(vf.TaskData, arbitrary_types_allowed=True):
        grid: np.ndarray
        anything: object
        level: int = 0

    async def run_member(group, member):
        return [said(member)]

    anything = {(1, 2): b"\xff", "half": "\ud83d", "kind": range(3), "nan": float("nan")}
    step(folder, run_member, task=vf.Task(Data(prompt="?", grid=np.eye(2), anything=anything), vf.TaskConfig()))
    task = read_transcripts(folder.transcript(1))[0].task
    assert (task.keys(), task["grid"]) == ({"prompt", "grid", "anything", "level"}, [[1, 0], [0, 1]])
    assert task["anything"] == {"(1, 2)": "/w==", "half": "\\ud83d", "kind": "range(0, 3)", "nan": None}


def test_a_huge_column_prompt_or_exception_does_not_swell_a_step(folder):
    class Data(vf.TaskData):
        document: str
        numbers: list[int]

    huge = "begin" + "x" * 2**21 + "end"

    async def run_member(group, member):
        messages = [{"role": "user", "content": huge}, *said(member).messages]
        if member == 0:
            return [dropped("error", huge, messages=messages)]
        return [replace(said(member), messages=messages)]

    task = vf.Task(Data(prompt="?", document=huge, numbers=[7] * 2**20), vf.TaskConfig())
    step(folder, run_member, replace(SOURCE, group_size=8), task, batch_size=16, max_failed_fraction=1)
    written = read_transcripts(folder.transcript(1))
    groups = len({each.group for each in written})
    assert len(written) == 8 * groups
    assert folder.transcript(1).stat().st_size < groups * (3 * MAX_TEXT_CHARS + MAX_DETAIL_CHARS + 4000)
    for each in written:
        for text in (each.task["document"], each.messages[0]["content"], *[each.detail] * bool(each.dropped)):
            assert re.fullmatch(r"beginx+ \[[\d,]+ characters are left out of the transcript\] x+end", text)
        assert each.task["numbers"].startswith("[7,7,") and each.task["prompt"] == "?"


def test_a_configs_secret_reaches_no_transcript_by_an_error_or_a_tasks_field(folder, monkeypatch):
    class Data(vf.TaskData):
        judge_key: str

    async def run_member(group, member):
        return [dropped("error", "sk-0123456789 was refused by http://judge/v1?key=0123456789")]

    monkeypatch.setattr(secrets, "_loaded", {})
    secrets.remember_secrets({"env_vars": {"JUDGE": "sk-0123456789"}})
    with pytest.raises(UserError, match="Too many"):
        step(folder, run_member, task=vf.Task(Data(prompt="?", judge_key="sk-0123456789"), vf.TaskConfig()))
    stored = folder.transcript(1).read_text()
    assert "was refused by http://judge/v1" in stored and "0123456789" not in stored


def test_failures_that_stop_the_run_between_two_steps_are_all_written(folder):
    between_steps = asyncio.Event()

    async def run_member(group, member):
        if group.number < 2:
            return [said(member)]
        await between_steps.wait()
        return [dropped("error", f"{group.number} {member}")]

    async def main():
        scheduler = RepeatableScheduler(CONFIG, run_group_by(run_member), endless_groups(task=TASK), spare_groups=3)
        await fill_step(scheduler, Batcher(CONFIG, 1))
        between_steps.set()
        await asyncio.wait(scheduler.running.values())
        with Transcriber(TranscriptsConfig(), folder).recording(2, scheduler):
            await fill_step(scheduler, Batcher(CONFIG, 2), step=2)

    with pytest.raises(UserError, match="Too many rollouts fail"):
        asyncio.run(main())
    assert [each.detail for each in read_transcripts(folder.transcript(2))] == [
        f"{g} {m}" for g in (2, 3, 4) for m in (0, 1)
    ]
