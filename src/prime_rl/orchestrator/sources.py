"""The run's sources, loaded at the start: which tasks are evaluated, which are trained on, and whether they fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig
from prime_rl.configs.orchestrator import EvalConfig, OrchestratorConfig
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Source
from prime_rl.orchestrator.hints import require_hints
from prime_rl.orchestrator.task_stream import HeldOut, TaskStream, eval_tasks, is_row, place_of, prompt_of
from prime_rl.orchestrator.workers.protocol import TaskCodec
from prime_rl.orchestrator.workers.rendering import Renderer
from prime_rl.run.provenance import prompt_digest, prompts_of_run
from prime_rl.run.reports import notify
from prime_rl.run.run import Run
from prime_rl.tasks.advantages import load_advantage
from prime_rl.tasks.environments import has_tools, load_env
from prime_rl.tasks.table_taskset import keep_apart

MEASURED_TASKS = 1000  # of an environment, which may be endless. Every row of a table is measured

Task = Any  # verifiers' own


@dataclass(frozen=True)
class RunTasks:
    sources: list[Source]  # all that were loaded
    trained: list[Source]
    evaluated: list[tuple[Source, list[Task]]]  # each with its held-out tasks
    stream: TaskStream


def load_tasks(config: OrchestratorConfig, run: Run, renderer: Renderer | None, *, trains: bool) -> RunTasks:
    """Load every source, and refuse one that can't be trained on or evaluated. It needs no server.

    Without a `renderer`, the prompts are not checked against the model.
    """
    train, named = load_sources(config, trains)
    sources = sources_to_evaluate(config, train, named)
    evals = config.eval
    held_out = [eval_tasks(source, evals.max_examples(source.name)) for source in sources] if evals else []
    seen = prompts_of_run(run.folder, run.start_step) if evals and not evals.include_trained else set()
    evaluated = [(source, _untrained(source, own, seen, run)) for source, own in zip(sources, held_out, strict=True)]
    trained = train if trains else []
    for source in trained:
        if (first := next(iter(source.env.taskset), None)) is None:
            raise UserError(f"The source {source.name!r} has no tasks to train on.")
        TaskCodec(source.env.taskset).encode(first)  # it refuses a task that can't be sent to a worker
        if source.algo.type == "opsd":
            require_hints(source, _measured(source), renderer.chat if renderer else None)
    stream = TaskStream(trained, HeldOut(held_out), run.seed, run.data_position)
    if renderer:
        if any(has_tools(type(source.env.taskset)) for source in (*train, *named)):
            renderer.chat.require_tools()
        for source in trained:
            _require_room(f"prompts of {source.name}", _measured(source), "are skipped", renderer, config, run)
        for source, own in evaluated:
            _require_room(f"eval prompts of {source.name}", own, "count as failures", renderer, config, run)
    return RunTasks([*train, *named], trained, evaluated, stream)


def load_sources(config: OrchestratorConfig, trains: bool = True) -> tuple[list[Source], list[Source]]:
    """Load the sources to train on, and those that `[orchestrator.eval]` names."""

    def load(source: SourceConfig, group_size: int, sampling: SamplingConfig, algo: AlgoConfig) -> Source:
        settings = source.group_size or group_size, source.own_sampling(sampling)
        algorithm = load_advantage(algo), source.curriculum or CurriculumConfig()
        return Source(source.name, source.ratio, load_env(source), *settings, *algorithm, algo=algo, config=source)

    if trains and not config.train.source:
        raise UserError("There is nothing to train on. Add an `[[orchestrator.train.source]]` table.")
    evals = config.eval or EvalConfig()
    trained, evaluated = config.sources()
    train = [load(source, config.group_size, config.train.sampling, config.algos[source.name]) for source in trained]
    named = [load(source, evals.group_size, evals.sampling, AlgoConfig()) for source in evaluated]
    named = [replace(each, sampling=each.sampling.with_format_of(config.train.sampling)) for each in named]
    keep_apart([source.env.taskset for source in (*train, *named)])
    return train, named


def sources_to_evaluate(config: OrchestratorConfig, train: Sequence[Source], named: Sequence[Source]) -> list[Source]:
    if config.eval is None or named:
        return list(named)
    unscored = {source.name for source in config.train.source if not source.is_scored}
    scored = [source for source in train if source.name not in unscored]
    if unscored and not scored:
        raise UserError(
            "An eval needs rewards, and no source has any. Give one `rewards`, add an [[orchestrator.eval.source]], "
            "or turn the evals off with --no-orchestrator.eval."
        )
    size, sampling = config.eval.group_size, config.eval.sampling
    return [
        replace(each, group_size=size, sampling=sampling.with_format_of(each.sampling), algo=AlgoConfig())
        for each in scored
    ]


def digests_of(task: Task) -> tuple[str, str]:
    """The digests of its prompt, and of the task as a whole."""
    if is_row(task):
        return prompt_digest(task.example.asked), prompt_digest(task.key)
    return prompt_digest(prompt_of(task)), prompt_digest(task.hash)


def _measured(source: Source) -> list[Task]:
    return list(islice(source.env.taskset, None if source.config and source.config.data else MEASURED_TASKS))


def _untrained(source: Source, tasks: Sequence[Task], seen: set[str], run: Run) -> list[Task]:
    """The eval tasks that the model has not been trained on.

    Where an environment's tasks share a prompt, as in a game with a hidden answer, the prompt is not the task.
    """
    digests = list(map(digests_of, tasks))
    prompts, wholes = map(set, zip(*digests, strict=True))
    by_prompt = is_row(tasks[0]) or (len(prompts) == len(wholes) and prompt_digest("") not in prompts)
    known = [whole in seen or (by_prompt and prompt in seen) for prompt, whole in digests]
    if all(known):
        raise UserError(
            f"The model has been trained on all {len(tasks)} eval prompts of {source.name}, so none is held out. "
            "Evaluate on other prompts, or fine-tune without these by naming their table in `data.held_out_by`. "
            "To score them all the same, set `orchestrator.eval.include_trained`."
        )
    if any(known):
        counts = f"{sum(known)} of the {len(tasks)} eval prompts of {source.name}"
        notify(run.folder, f"The model has been trained on {counts}, so they are left out.")
    return [task for task, is_known in zip(tasks, known, strict=True) if not is_known]


def _require_room(
    what: str, tasks: Sequence[Task], fate: str, renderer: Renderer, config: OrchestratorConfig, run: Run
) -> None:
    lengths = [len(renderer.first_prompt(task) or ()) for task in tasks]
    if not (count := sum(length >= run.seq_len for length in lengths)):
        return
    longest = tasks[lengths.index(max(lengths))]
    place = f" ({place_of(longest)})" if is_row(longest) else ""
    finding = f"{count} of {len(tasks)} {what} leave no room for a reply within `seq_len` = {run.seq_len}"
    advice = f"The longest{place} has {max(lengths)} tokens. Raise `seq_len`, or remove them."
    if count > config.max_failed_fraction * len(tasks) or count == len(tasks):
        raise UserError(f"{finding}. {advice}")
    notify(run.folder, f"Warning: {finding}, and {fate}. {advice}")
