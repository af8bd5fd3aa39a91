"""The process of `launcher/preflight.py`. Each check imports what it needs, since most runs need few."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.launcher.preflight import Findings, findings_path
from prime_rl.launcher.provenance import held_out_name, short_digest, table_name
from prime_rl.models.local import is_whole
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import prompt_digest
from prime_rl.run.reports import notify
from prime_rl.run.run import Run
from prime_rl.tasks.conversations import asked_in
from prime_rl.tasks.demonstrations import validation_set
from prime_rl.tasks.functions import LoadedFunction
from prime_rl.tasks.reverse_text import data as reverse_text
from prime_rl.tasks.tables import load_table


def run_checks(spec: Spec, folder: RunFolder, *names: str) -> None:
    checker = _Checker(spec, folder)
    for name in names:
        try:
            with _unless_it_downloads(folder):
                getattr(checker, name)()
        except UserError as error:
            checker.findings = Findings(error=str(error))
            break
    write_record(findings_path(folder), checker.findings)


@contextmanager
def _unless_it_downloads(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not _needs_download(error):
            raise
        notify(folder, f"Not checked, since that takes a download: {str(error).partition(': ')[0]}.")


def _needs_download(error: BaseException | None) -> bool:
    from huggingface_hub import is_offline_mode  # slow to import

    while error is not None and not isinstance(error, ConnectionError):
        error = error.__cause__
    return error is not None and is_offline_mode()


class _Checker:
    """A method for each `Check`."""

    def __init__(self, spec: Spec, folder: RunFolder) -> None:
        self.spec, self.folder, self.findings = spec, folder, Findings()
        self.orchestrator = spec.orchestrator or OrchestratorConfig()
        self.model = spec.model if is_whole(Path(spec.model.name)) else None  # or it would have to be downloaded

    def tables(self) -> None:
        from prime_rl.tasks.rewards import import_path_of, try_rewards

        train, evals = self.orchestrator.sources()
        for function in (reward.function for source in (*train, *evals) for reward in source.rewards):
            LoadedFunction(f"reward `{function}`", import_path_of(function))  # first: a dry run may not read its table
        for source, is_eval in (*((each, False) for each in train), *((each, True) for each in evals)):
            if source.data:
                with _unless_it_downloads(self.folder):
                    table, name = load_table(source.data), table_name(source, is_eval=is_eval)
                    self._note_data(name, (example.key for example in (*table.train, *table.held_out)))
                    self._note_data(held_out_name(name), (example.key for example in table.held_out))
                    try_rewards(self.orchestrator, self.spec.max_steps, only=source)
                    if source.agent:
                        from prime_rl.tasks.agents import Agent

                        Agent(source.agent).require_fit(source.data, table.columns)

    def advantage(self) -> None:
        from prime_rl.tasks.advantages import try_advantage

        for source in self.orchestrator.sources()[0]:
            try_advantage(self.spec.algos[source.name], source.group_size or self.orchestrator.group_size, source)

    def demonstrations(self) -> None:
        config = self.spec.sft
        assert config is not None
        if (data := config.data).type == "fake":
            return
        self._check_conversations(data, config.renderer, config.train_seq_len)
        if config.val:
            self._check_conversations(config.val.data, config.renderer, config.val.data.seq_len or config.train_seq_len)
        if data.rows:
            conversations = validation_set(data, config.seed)
            self._note_data("the demonstrations", sorted(set(map(ascii, conversations))))
        else:
            texts, rng = reverse_text.load_prompts(data.prompts, "train"), random.Random(0)
            conversations = [reverse_text.demonstration(text, data, rng) for text in texts]
        turns = (each[:n] for each in conversations for n, message in enumerate(each) if message["role"] == "assistant")
        self.findings = replace(self.findings, trained_prompts=[prompt_digest(asked_in(turn)) for turn in turns])

    def warm_start(self) -> None:
        config = self.spec.warm_start
        assert config is not None
        self._check_conversations(config.data, config.renderer, config.train_seq_len)

    def loss(self) -> None:
        from prime_rl.trainer.custom_loss import try_loss

        assert self.spec.trainer is not None
        try_loss(self.spec.trainer.loss, self.spec.replays)

    def teachers(self) -> None:
        from prime_rl.models.teacher import check_teacher

        for teacher in self.spec.local_teachers:
            check_teacher(teacher, self.spec.model, self.spec.seq_len)

    def routers(self) -> None:
        from prime_rl.trainer.model.routing import check_routers

        try:
            check_routers(self.spec.model)
        except UserError as error:
            if self.spec.replays_routes:
                raise
            self.findings = replace(self.findings, unreplayable=str(error.__cause__))

    def lora(self) -> None:
        from prime_rl.trainer.model.loading import meta_model
        from prime_rl.trainer.model.lora import choose_targets

        assert self.spec.lora is not None
        choose_targets(meta_model(self.spec.model), self.spec.lora.target_modules)

    def vllm(self) -> None:
        from prime_rl.inference.server import parse_options

        assert self.spec.inference is not None
        parse_options(self.spec.inference.vllm)

    def sources(self) -> None:
        from prime_rl.orchestrator.sources import load_tasks
        from prime_rl.orchestrator.workers.rendering import Renderer

        renderer = Renderer(self.orchestrator.renderer, self.model) if self.model else None
        tasks = load_tasks(self.orchestrator, Run.of(self.spec, self.folder), renderer, trains=self.spec.makes_batches)
        tasks.stream.try_curricula()

    def _check_conversations(self, data: DemonstrationsConfig, renderer: RendererConfig, seq_len: int) -> None:
        if data.rows:
            from prime_rl.trainer.demonstrations import check_demonstrations

            check_demonstrations(data, renderer, seq_len, self.model)

    def _note_data(self, name: str, rows: Iterable[Any]) -> None:
        """By its rows as they are read, so that saving a file in another way is no edit."""
        self.findings.data[name] = short_digest(["\n".join(rows).encode()])
