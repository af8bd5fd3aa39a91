"""The process of `launcher/preflight.py`. Each check imports what it needs, since most runs need few."""

import hashlib
import random
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from prime_rl.configs.commands import SFTConfig, TrainingConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.custom.function import LoadedFunction
from prime_rl.data import reverse_text
from prime_rl.data.conversations import asked_in
from prime_rl.data.demonstrations import validation_set
from prime_rl.data.tables import load_table
from prime_rl.errors import UserError
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher.preflight import Checks, Findings, checks_path, findings_path
from prime_rl.launcher.provenance import held_out_name, table_name
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import notify
from prime_rl.run.run import Run
from prime_rl.run.trained_prompts import prompt_digest


def run_checks(config: TrainingConfig, folder: RunFolder) -> None:
    checker = _Checker(config, folder, read_record(checks_path(folder), Checks))
    for name in checker.checks.names:
        try:
            getattr(checker, name)()
        except UserError as error:
            if not _needs_download(error):
                checker.findings = Findings(error=str(error))
                break
            notify(folder, f"Not checked, since that takes a download: {str(error).partition(': ')[0]}.")
    write_record(findings_path(folder), checker.findings)


def _needs_download(error: BaseException | None) -> bool:
    from huggingface_hub import is_offline_mode  # slow to import

    while error is not None and not isinstance(error, ConnectionError):
        error = error.__cause__
    return error is not None and is_offline_mode()


class _Checker:
    """A method for each `Check`."""

    def __init__(self, config: TrainingConfig, folder: RunFolder, checks: Checks) -> None:
        self.own, self.config, self.folder, self.checks = config, config.as_rl(), folder, checks
        self.model = self.config.model.model_copy(update={"name": checks.model_dir}) if checks.model_dir else None
        self.findings = Findings()

    def tables(self) -> None:
        from prime_rl.custom.reward_trial import try_rewards

        train, evals = self.config.orchestrator.sources()
        for function in (reward.function for source in (*train, *evals) for reward in source.rewards):
            if not function.isidentifier():  # first, since a table may be one that a dry run can't read
                LoadedFunction(f"reward `{function}`", function)
        for source in (*train, *evals):
            if source.data:
                table, name = load_table(source.data), table_name(source, is_eval=source not in train)
                self._note_data(name, (example.key for example in (*table.train, *table.held_out)))
                self._note_data(held_out_name(name), (example.key for example in table.held_out))
        try_rewards(self.config.orchestrator, self.config.max_steps)

    def advantage(self) -> None:
        from prime_rl.custom.advantage import try_advantage

        orchestrator = self.config.orchestrator
        for source in orchestrator.train.source:
            try_advantage(source.algo or orchestrator.algo, source.group_size or orchestrator.group_size)

    def demonstrations(self) -> None:
        config = self.own
        assert isinstance(config, SFTConfig)
        if (data := config.train_data).type == "fake":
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
        from prime_rl.launcher.warm_start import fine_tuning_of

        config = fine_tuning_of(self.config)
        self._check_conversations(config.data, config.renderer, config.train_seq_len)

    def loss(self) -> None:
        from prime_rl.custom.loss import try_loss

        try_loss(self.config.trainer.loss, self.config.orchestrator.train.replays)

    def teachers(self) -> None:
        from prime_rl.models.teacher import check_teacher

        assert self.model is not None
        for teacher in self.checks.teacher_dirs:
            check_teacher(teacher, self.model, self.config.seq_len)

    def routers(self) -> None:
        from prime_rl.trainer.routing_probe import check_routers

        assert self.model is not None
        try:
            check_routers(self.model)
        except UserError as error:
            if self.config.trainer.enable_router_replay:
                raise
            self.findings = replace(self.findings, unreplayable=str(error.__cause__))

    def sources(self) -> None:
        from prime_rl.orchestrator.environments.rendering import Renderer
        from prime_rl.orchestrator.prompts import load_tasks

        config = self.config
        run = Run(self.folder, self.model or config.model, config.max_steps, config.seq_len, config.seed)
        renderer = Renderer(config.orchestrator.renderer, self.model) if self.model else None
        load_tasks(config.orchestrator, run, renderer, trains=self.checks.trains and config is self.own)

    def _check_conversations(self, data: DemonstrationsConfig, renderer: RendererConfig, seq_len: int) -> None:
        if data.rows:
            from prime_rl.trainer.conversations import check_demonstrations

            check_demonstrations(data, renderer, seq_len, self.model)

    def _note_data(self, name: str, rows: Iterable[Any]) -> None:
        """By its rows as they are read, so that saving a file in another way is no edit."""
        self.findings.data[name] = hashlib.sha256("\n".join(rows).encode()).hexdigest()[:16]
