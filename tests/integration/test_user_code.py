"""Users' code as they write it: with pools and clients made on import, calls that block, and programs of its own."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from prime_rl.errors import MAX_ERROR_CHARS, UserError
from prime_rl.rollouts.transcripts import read_transcripts
from tests.integration.orchestrating import Reference, metrics, play, rollouts, settings
from tests.integration.runs import survivors

TASKSET = """
import verifiers.v1 as vf

__all__ = ["Tasks", "Mine"]


class Task(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace) -> float:
        return sum(map(ord, trace.last_reply)) % 1009 / 1009


class Tasks(vf.Taskset[Task]):
    def load(self):
        return (Task(vf.TaskData(prompt=prompt), self.config.task) for prompt in "ab")
"""
POOLS = """
import asyncio, multiprocessing, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor


def worth(text):
    return sum(map(ord, text)) % 1009 / 1009


THREADS = ThreadPoolExecutor(1)
assert THREADS.submit(worth, "").result() == asyncio.run(asyncio.sleep(0, 0))
PROCESSES = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def threads(completions):
    return list(THREADS.map(worth, completions))


def spawned(completions):
    return list(PROCESSES.map(worth, completions))


def served(completions):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.map(worth, completions)


async def plugged(trace):
    return spawned([trace.last_reply])[0]
"""


def saved(path, code):
    path.write_text(code)
    return str(path)


def table(folder, *rewards, prompts="ab"):
    rows = saved(folder / "rows.csv", "\n".join(["prompt", *prompts]))
    return {"data": {"path": rows, "eval_fraction": 0}, "rewards": list(rewards)}


def environment(folder, code, **env):
    file = saved(folder / "tasks.py", TASKSET + code)
    return {"name": "mine", "env": env | {"taskset": {"id": file, **env.get("taskset", {})}}}


@pytest.fixture
def nothing_left():
    before = psutil.Process().children(recursive=True)
    yield
    assert not survivors(set(psutil.Process().children(recursive=True)) - set(before), timeout_s=5)


def test_a_reward_file_may_use_pools_and_none_runs_the_main_script(tiny_server, tmp_path, monkeypatch, nothing_left):
    script = saved(tmp_path / "no_guard.py", "raise SystemExit('The script ran again.')")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=script, __spec__=None))
    file, names = saved(tmp_path / "my rewards.v2.py", POOLS), ("threads", "spawned", "served")
    config = settings(table(tmp_path, *(f"{file}:{name}" for name in names)), env_timeout_s=30)
    folder = play(tiny_server, tmp_path / "run", config)
    assert len(rollouts(folder)) == 8
    for each in read_transcripts(folder.transcript(1)):
        assert each.rewards == dict.fromkeys(names, pytest.approx(each.reward / 3))


def test_an_environment_may_use_pools_and_its_tasks_may_hold_them(tiny_server, tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor

POOL = ThreadPoolExecutor(1)
POOL.submit(print).result()


class Pooled(Task):
    @vf.reward
    async def held(self, trace) -> float:
        return self.pool.submit(len, self.data.prompt).result()


class Tasks(vf.Taskset[Pooled]):
    def load(self):
        for prompt in POOL.map(str.upper, "ab"):
            (task := Pooled(vf.TaskData(prompt=prompt), self.config.task)).pool = POOL
            yield task
"""
    plugged = {"task": {"rewards": {"plugged": {"fn": f"{saved(tmp_path / 'pools.py', POOLS)}:plugged"}}}}
    config = settings(environment(tmp_path, code, taskset=plugged), env_timeout_s=30)
    folder = play(tiny_server, tmp_path / "run", config)
    assert len(rollouts(folder)) == 8
    for each in read_transcripts(folder.transcript(1)):
        assert each.rewards["held"] == 1 and each.rewards["plugged"] == each.rewards["letters"]


def test_a_new_worker_runs_the_file_as_it_was_and_the_orchestrator_never_does(tiny_server, tmp_path, caplog):
    code = """
import multiprocessing, os
from pathlib import Path

POOL = multiprocessing.get_context("fork").Pool(1)  # which outlives the worker
with Path(__file__).with_name("loads").open("a") as loads:
    print(os.getpid(), file=loads)


def reward(completions):
    if not (edited := Path(__file__).with_name("edited")).exists():
        edited.touch()
        Path(__file__).write_text("def reward(completions): return [-1] * len(completions)")
        os._exit(1)
    return list(range(len(completions)))
"""
    source = table(tmp_path, f"{saved(tmp_path / 'rewards.py', code)}:reward", prompts="a")
    folder = play(tiny_server, tmp_path / "run", settings(source, batch_size=4, env_timeout_s=60))
    assert sorted(rollout.reward for rollout in rollouts(folder)) == [0, 1, 2, 3]
    assert "ended the process that it ran in" in caplog.text
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == 2 and str(psutil.Process().pid) not in loads


HARNESS = """
import asyncio, subprocess, sys, threading
import openai

ALL_AT_ONCE, SHARED = threading.Barrier(8, timeout=30), asyncio.Semaphore(1)


def talk(endpoint, secret, prompt):
    client, messages = openai.OpenAI(base_url=endpoint, api_key=secret), [dict(role="user", content=prompt)]
    for _ in range(2):
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
        messages += [dict(role="assistant", content=reply or ""), dict(role="user", content="more")]
        ALL_AT_ONCE.wait()
    return vf.ProgramResult(0, "", "")


class Mine(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    {kind} launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        {body}
"""
ASYNCHRONOUS = """assert threading.current_thread() is threading.main_thread()
        async with SHARED:  # bound to the first loop that waits for it
            await asyncio.sleep(0.01)
        return await asyncio.to_thread(talk, endpoint, secret, data.prompt)"""
BLOCKING = {
    "never awaits": ("async def", "return talk(endpoint, secret, asyncio.run(asyncio.sleep(0, data.prompt)))"),
    "plain": ("def", "return talk(endpoint, secret, data.prompt)"),
    "awaits its runtime too": (
        "async def",
        """made = await runtime.run(["mkdir", "once"], {})
        echo = await runtime.exec(["printf", data.prompt], {})
        prompt = b"".join([chunk async for chunk in echo.stdout]).decode()
        assert made.exit_code == await echo.wait() == 0
        return talk(endpoint, secret, prompt)""",
    ),
}


def play_harness(server, folder, kind, body):
    source = environment(folder, HARNESS.format(kind=kind, body=body))
    return play(server, folder / "run", settings(source, env_timeout_s=60))


@pytest.fixture(scope="module")
def never_blocked(tiny_server, tmp_path_factory):
    return play_harness(tiny_server, tmp_path_factory.mktemp("harness"), "async def", ASYNCHRONOUS)


@pytest.mark.parametrize("how", BLOCKING)
def test_a_harness_may_call_a_synchronous_client(tiny_server, tiny_model, tmp_path, never_blocked, how):
    def trained(folder):
        return [(r.token_ids.tolist(), r.sampled.tolist(), r.masks, r.advantage) for r in rollouts(folder)]

    folder, reference = play_harness(tiny_server, tmp_path, *BLOCKING[how]), Reference(tiny_model)
    assert len({rollout.episode for rollout in rollouts(folder)}) == 8 and metrics(folder)["train/turns/mean"] == 2
    assert trained(folder) == trained(never_blocked)
    for rollout in rollouts(folder):
        reference.assert_replays(rollout)


def test_a_program_gets_only_the_secrets_that_the_config_gives_it(tiny_server, tmp_path, monkeypatch):
    code = """
import asyncio, json, os, subprocess
from pathlib import Path
from prime_rl.tasks.harness import InProcessHarness


class Mine(InProcessHarness):
    async def launch(self, ctx, trace, runtime, *rest):
        own = self.config.resolved_env
        started = await runtime.exec(["env"], own)
        by_asyncio = await asyncio.create_subprocess_shell("env", stdout=subprocess.PIPE)
        seen = {
            "python": "\\n".join(map("=".join, os.environ.items())),
            "run": (await runtime.run(["env"], own)).stdout,
            "exec": b"".join([chunk async for chunk in started.stdout]).decode(),
            "subprocess": subprocess.getoutput("env"),
            "asyncio": (await by_asyncio.communicate())[0].decode(),
        }
        Path(__file__).with_name("seen").write_text(json.dumps(seen))
        return await super().launch(ctx, trace, runtime, *rest)
"""
    shell = dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "DATABASE", "FORWARDED"], "secret")
    shell |= {"PIP_INDEX_URL": "http://me:secret@127.0.0.1/simple", "JAVA_HOME": "/java"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    source = environment(tmp_path, code, agent={"harness": {"forward_env": ["FORWARDED"]}})
    play(tiny_server, tmp_path / "run", settings(source, env_vars={"SEARCH_API_KEY": "given"}))
    seen = json.loads((tmp_path / "seen").read_text())
    assert not any(tiny_server.token in text for text in seen.values())
    seen = {way: dict(line.partition("=")[::2] for line in text.splitlines()) for way, text in seen.items()}
    assert seen.pop("python").items() >= shell.items()
    for way, variables in seen.items():
        forwarded = ["FORWARDED"] if way in ("run", "exec") else []
        assert [name for name, value in variables.items() if "secret" in value] == forwarded
        assert variables.items() >= {"SEARCH_API_KEY": "given", "JAVA_HOME": "/java", "HOME": str(Path.home())}.items()


@pytest.mark.parametrize("kind", ["table", "environment"])
def test_a_huge_exception_is_cut(tiny_server, tmp_path, caplog, kind):
    code = """
def fail(prompt):
    if prompt == "a":
        raise ValueError("It began" + "x" * 2_000_000 + "and ended")


def reward(prompts):
    return fail(prompts[0]) or list(range(len(prompts)))


async def huge(self) -> float:
    return fail(self.data.prompt) or 0


Task.huge = vf.reward(huge)
"""
    source = environment(tmp_path, code)
    if kind == "table":
        source = table(tmp_path, f"{tmp_path / 'tasks.py'}:reward")
    folder = play(tiny_server, tmp_path / "run", settings(source))
    details = [each.detail for each in read_transcripts(folder.transcript(1)) if each.dropped]
    assert len(details) == 4 and all("It began" in each and "and ended" in each for each in details)
    assert max(map(len, [*details, *caplog.messages])) < MAX_ERROR_CHARS + 100


def test_a_file_that_a_worker_cannot_load_stops_the_run(tiny_server, tmp_path, nothing_left):
    file = saved(tmp_path / "rewards.py", "\nraise ValueError('x' * 2_000_000)")
    with pytest.raises(UserError, match=r"rewards\.py, line 2: Can't load the reward") as raised:
        play(tiny_server, tmp_path / "run", settings(table(tmp_path, f"{file}:reward")))
    assert len(str(raised.value)) < MAX_ERROR_CHARS + 500
