import importlib
import itertools
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import verifiers.v1 as vf

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Source
from prime_rl.orchestrator.sources import load_tasks
from prime_rl.orchestrator.task_stream import HeldOut, TaskStream, eval_tasks
from prime_rl.orchestrator.workers import interception
from prime_rl.orchestrator.workers.protocol import TaskCodec
from prime_rl.orchestrator.workers.rendering import MessageLog, Renderer
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.tasks.environments import load_env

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


def check(config, folder, renderer=None):
    load_tasks(config, Run(RunFolder(folder), ModelConfig(), 1, 2048), renderer, trains=True)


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


def test_an_eval_can_take_all_tasks_and_they_keep_their_keys():
    first, again = ([task.key for task in eval_tasks(source(), count)] for count in (None, 5))
    assert len(set(first)) == 20 and first[:5] == again
    with pytest.raises(UserError, match="endless"):
        eval_tasks(source(count=None), None)


def test_a_conversation_keeps_what_a_later_prompt_leaves_out():
    ask, hint, summary = (vf.UserMessage(content=text) for text in ("ask", "hint", "summary"))
    conversation = MessageLog()
    for prompt, reply in [([ask], "one "), ([ask, vf.AssistantMessage(content="one"), hint], "two"), ([summary], "3")]:
        conversation.add_prompt(prompt)
        conversation.add(vf.AssistantMessage(content=reply))
    assert [each["content"] for each in conversation.messages] == ["ask", "one ", "hint", "two", "summary", "3"]


def test_holding_out_every_task_is_an_error():
    with pytest.raises(UserError, match="num_examples"):
        TaskStream([source()], HeldOut([eval_tasks(source(), 128)]), 0, {})


def test_reverse_text_evals_on_its_held_out_split_and_runs_on_this_machine():
    env = load_env(SourceConfig(name="r", env={"taskset": REVERSE_TEXT}))
    held = {task.data.prompt for task in eval_tasks(Source("r", 1, env), 1000)}
    assert 30 < len(held) < 90
    assert not held & {task.data.prompt for task in env.taskset}
    assert (env.config.agent.harness.id, env.config.agent.runtime.type) == ("prime-rl-in-process", "subprocess")


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"taskset": {"id": "no-such-taskset"}}, "'no-such-taskset' not found"),
        ({"taskset": {"id": "nowhere/tasks.py"}}, "no file nowhere/tasks.py"),
        ({"taskset": REVERSE_TEXT | {"instructon": ""}}, "env.taskset.instructon"),
        ({"taskset": {"id": "reverse-text", "prompts": {"path": "nowhere.txt"}}}, "nowhere.txt"),
        ({"taskset": REVERSE_TEXT | {"task": {"rewards": {"r": {"fn": "json:lods"}}}}}, "'json:lods' is not a"),
        ({"taskset": REVERSE_TEXT, "agent": {"harness": {"id": "nul"}}}, "'nul' not found"),
        ({"taskset": REVERSE_TEXT, "agent": {"sampling": {"temperature": 0.5}}}, "env.agent.sampling.temperature"),
    ],
)
def test_a_mistake_in_a_source_is_named(tmp_path, env, complaint):
    with pytest.raises(UserError, match=complaint):
        check(OrchestratorConfig(train={"source": [{"name": "mine", "env": env}]}), tmp_path)


def test_a_taskset_with_tools_gets_a_harness_that_can_call_them_and_needs_a_renderer_that_has_them(
    tmp_path, tiny_model
):
    (tmp_path / "tooled.py").write_text(
        "import verifiers.v1 as vf\n"
        "__all__ = ['Tooled']\n"
        "class Tooled(vf.Taskset):\n"
        "    def load(self): return [vf.Task(vf.TaskData(prompt='p'))]\n"
        "    toolsets = classmethod(lambda cls, config: [])\n"
    )
    env = load_env(SourceConfig(name="t", env={"taskset": {"id": str(tmp_path / "tooled.py")}}))
    assert (env.config.agent.harness.id, env.config.agent.runtime.type) == ("null", "subprocess")
    config = OrchestratorConfig(
        train={"source": [{"name": "t", "env": {"taskset": {"id": str(tmp_path / "tooled.py")}}}]}
    )
    with pytest.raises(UserError, match=r"has tools.* qwen3,"):
        check(config, tmp_path, Renderer(RendererConfig(), ModelConfig(name=str(tiny_model))))


def taskset_file(path, name):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"import verifiers.v1 as vf\n__all__ = ['{name}']\nclass {name}(vf.Taskset):\n    load = list\n")
    return str(path)


def loaded(taskset_id):
    return type(load_env(SourceConfig(name="t", env={"taskset": {"id": taskset_id}})).taskset).__name__


def test_no_taskset_hides_another_of_the_same_name(tmp_path, monkeypatch):
    assert loaded(taskset_file(tmp_path / "mine/reverse_text.py", "Mine")) == "Mine"
    assert loaded("reverse-text") == "ReverseTextTaskset"
    taskset_file(tmp_path / "site/reverse_text.py", "Installed")
    monkeypatch.syspath_prepend(tmp_path / "site")
    importlib.invalidate_caches()
    try:
        with pytest.raises(
            UserError, match=r"both built in and installed.*prime_rl/reverse-text.*installed/reverse-text"
        ):
            loaded("reverse-text")
        assert [loaded(f"{owner}/reverse-text") for owner in ("prime_rl", "installed")] == [
            "ReverseTextTaskset",
            "Installed",
        ]
    finally:
        sys.modules.pop("reverse_text", None)


@pytest.mark.parametrize(
    "code",
    [
        "import verifiers as vf\ndef load_environment() -> vf.Environment: ...",
        "import verifiers as vf\ndef load_environment():\n    return vf.SingleTurnEnv()",
        "from verifiers import SingleTurnEnv",
        "from verifiers.envs.singleturn_env import SingleTurnEnv",
    ],
)
def test_an_environment_for_the_older_api_is_pointed_to_the_porting_example(tmp_path, code):
    (tmp_path / "old.py").write_text(code)
    with pytest.raises(UserError, match=r"needs the v1 API.*Porting an older environment"):
        loaded(str(tmp_path / "old.py"))


CLIENT = threading.Lock()  # which can't be copied either


def test_a_task_arrives_whole_with_the_workers_own_taskset_and_clients_or_is_refused():
    class Local(vf.Task[Data]):
        pass

    ours, theirs = source().env.taskset, source().env.taskset
    ours.pool, theirs.pool, ours.late = threading.Lock(), threading.Lock(), threading.Lock()
    task = Local(Data(prompt="p", secret=7))
    vars(task).update(board={1: (2, 3)}, check=lambda: CLIENT, taskset=ours.shuffle(), pool=ours.pool)
    arrived = TaskCodec(theirs).decode(TaskCodec(ours).encode(task))
    assert (type(arrived).__name__, arrived.data, arrived.board) == ("Local", task.data, task.board)
    assert arrived.taskset is theirs and arrived.pool is theirs.pool and arrived.check() is CLIENT
    task.late = ours.late  # as if `load` had made it
    with pytest.raises(UserError, match=r"can't make.*no attribute 'late'.*on import"):
        TaskCodec(theirs).decode(TaskCodec(ours).encode(task))
    task.lock = threading.Lock()
    with pytest.raises(UserError, match=r"class Local can't be copied.*lock"):
        TaskCodec(ours).encode(task)


def test_a_file_may_name_its_own_harness_in_its_code(tmp_path):
    (tmp_path / "own_harness.py").write_text(
        "import verifiers.v1 as vf\n"
        "__all__ = ['Tasks', 'Mine', 'Game']\n"
        "class Tasks(vf.Taskset):\n    load = list\n"
        "class Mine(vf.Harness[vf.HarnessConfig]):\n    launch = None\n"
        "class Seats(vf.EnvConfig):\n"
        "    agent: vf.AgentConfig = vf.AgentConfig.model_construct(harness=vf.HarnessConfig(id='own_harness'))\n"
        "class Game(vf.Env[Seats]):\n    run = None\n"
    )
    assert loaded(str(tmp_path / "own_harness.py")) == "Tasks"


def test_the_internals_that_we_lean_on_are_guarded(monkeypatch):
    interception.require_supported_verifiers.__wrapped__()
    monkeypatch.setattr(vf.Env, "serving", loaded)
    with pytest.raises(UserError, match=r"supports verifiers.*differs in verifiers.v1.env:Env.serving"):
        interception.require_supported_verifiers.__wrapped__()
