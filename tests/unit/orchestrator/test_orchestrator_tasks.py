import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import verifiers.v1 as vf

from prime_rl.configs.orchestrator import OrchestratorConfig, SourceConfig
from prime_rl.envs.loading import load_env
from prime_rl.errors import UserError
from prime_rl.orchestrator.sources import Source, check_sources
from prime_rl.orchestrator.tasks import HeldOut, TaskStream, eval_tasks

REVERSE_TEXT = {"id": "reverse-text", "prompts": {"generate": {"count": 300}, "eval_fraction": 0.2}}


class Data(vf.TaskData):
    secret: int


def source(name="a", ratio=1, count=20, prompt="prompt {}"):
    class Numbers(vf.Taskset):
        INFINITE = count is None

        def load(self):
            for n in itertools.islice(itertools.count(), count):
                yield vf.Task(Data(prompt=prompt.format(n), secret=n))

    return Source(name, ratio, SimpleNamespace(taskset=Numbers(vf.TasksetConfig())))


def take(stream, count):
    return [(d.source.name, d.task.data.secret, d.seed) for d in (next(stream) for _ in range(count))]


def test_each_pass_has_every_task_once_in_a_new_order_with_new_seeds():
    drawn = take(TaskStream([source()], HeldOut(), 0, {}), 40)
    first, second = ([secret for _, secret, _ in part] for part in (drawn[:20], drawn[20:]))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert len({seed for *_, seed in drawn}) == 40


def test_every_batch_has_each_sources_share():
    stream = TaskStream([source("a", 3), source("b", 1)], HeldOut(), 0, {})
    for _ in range(20):
        assert 3 <= Counter(name for name, *_ in take(stream, 16))["b"] <= 5


def test_a_stream_goes_on_from_its_position():
    sources = [source("finite", 2), source("endless", count=None)]
    stream = TaskStream(sources, HeldOut(), 5, {})
    take(stream, 47)
    resumed = TaskStream(sources, HeldOut(), 5, stream.position)
    assert take(resumed, 30) == take(stream, 30)


@pytest.mark.parametrize("count", [20, None])
@pytest.mark.parametrize("prompt", ["prompt {}", "guess my number"])
def test_eval_tasks_never_come_from_any_source(count, prompt):
    held = eval_tasks(source(count=count, prompt=prompt), 5)
    sources = [source(name, count=count, prompt=prompt) for name in "ab"]
    trained = {secret for _, secret, _ in take(TaskStream(sources, HeldOut([held]), 0, {}), 100)}
    assert len(trained) >= 15
    assert not trained & {task.data.secret for task in held}


def test_holding_out_every_task_is_an_error():
    with pytest.raises(UserError, match="num_examples"):
        TaskStream([source()], HeldOut([eval_tasks(source(), 128)]), 0, {})


def test_reverse_text_evals_on_its_held_out_split_and_runs_on_this_machine():
    env = load_env(SourceConfig(name="r", env={"taskset": REVERSE_TEXT}))
    held = {task.data.prompt for task in eval_tasks(Source("r", 1, env), 1000)}
    assert 30 < len(held) < 90
    assert not held & {task.data.prompt for task in env.taskset}
    assert (env.config.agent.harness.id, env.config.agent.runtime.type) == ("in-process", "subprocess")


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"taskset": {"id": "no-such-taskset"}}, "'no-such-taskset' not found"),
        ({"taskset": {"id": "nowhere/tasks.py"}}, "no file nowhere/tasks.py"),
        ({"taskset": REVERSE_TEXT | {"instructon": ""}}, "env.taskset.instructon"),
        ({"taskset": {"id": "reverse-text", "prompts": {"path": "nowhere.txt"}}}, "nowhere.txt"),
        ({"taskset": REVERSE_TEXT, "agent": {"harness": {"id": "nul"}}}, "'nul' not found"),
        ({"taskset": REVERSE_TEXT, "agent": {"sampling": {"temperature": 0.5}}}, "env.agent.sampling.temperature"),
    ],
)
def test_a_mistake_in_a_source_is_named(env, complaint):
    with pytest.raises(UserError, match=complaint):
        check_sources(OrchestratorConfig(train={"source": [{"name": "mine", "env": env}]}))


def test_a_taskset_with_tools_gets_a_harness_that_can_call_them(tmp_path):
    (tmp_path / "tooled.py").write_text(
        "import verifiers.v1 as vf\n"
        "__all__ = ['Tooled']\n"
        "class Tooled(vf.Taskset):\n"
        "    load = list\n"
        "    toolsets = classmethod(lambda cls, config: [])\n"
    )
    env = load_env(SourceConfig(name="t", env={"taskset": {"id": str(tmp_path / "tooled.py")}}))
    assert (env.config.agent.harness.id, env.config.agent.runtime.type) == ("null", "subprocess")
