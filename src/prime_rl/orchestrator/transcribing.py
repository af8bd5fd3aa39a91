"""Writing down every episode that a step or an eval has played."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prime_rl.configs.transcripts import TranscriptsConfig
from prime_rl.orchestrator.batching import Batcher
from prime_rl.orchestrator.collecting import Collector
from prime_rl.orchestrator.environments.tasks import fields_of
from prime_rl.rollouts.transcripts import Transcript, write_transcripts
from prime_rl.run.folder import RunFolder


class Transcriber:
    def __init__(self, config: TranscriptsConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder

    @contextmanager
    def step(self, step: int, collector: Collector, batcher: Batcher) -> Iterator[None]:
        yield
        self._write(self._folder.transcript(step), collector)

    @contextmanager
    def eval(self, version: int, collector: Collector) -> Iterator[None]:
        yield
        self._write(self._folder.transcript(version, is_eval=True), collector)

    def _write(self, path: Path, collector: Collector) -> None:
        transcripts = [
            Transcript(source=each.source, group=group.number, messages=each.messages, task=fields_of(group.task))
            for group in collector.taken
            for each in group.episodes
        ]
        write_transcripts(path, transcripts)
