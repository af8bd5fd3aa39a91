"""Having each group scored by its source's served teacher, while other groups are still being played."""

import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from prime_rl.models.tokenizer import Tokenizer
from prime_rl.orchestrator.groups import Group, Source, rollouts_of
from prime_rl.orchestrator.servers.teacher import TeacherServer
from prime_rl.orchestrator.servers.waiting import ROLE
from prime_rl.run.run import Run
from prime_rl.run.waiting import waiting


@asynccontextmanager
async def served_teachers(
    sources: Sequence[Source], tokenizer: Tokenizer, run: Run, timeout_s: float
) -> AsyncIterator[dict[str, TeacherServer]]:
    """By source, each checked before any rollout is played. Sources with the same teacher share its connection."""
    async with AsyncExitStack() as held:
        by_source, by_settings = {}, {}
        for source in sources:
            if (teacher := source.algo.teacher) is None or teacher.base_url is None:
                continue
            if (key := teacher.model_dump_json()) not in by_settings:
                connecting = TeacherServer.connect(
                    teacher.base_url,
                    tokenizer,
                    run.seq_len,
                    name=teacher.name,
                    api_key_var=teacher.api_key_var,
                    top_k=teacher.top_k,
                    timeout_s=timeout_s,
                )
                with waiting(run.folder, ROLE, f"the teacher of the source {source.name!r}"):
                    by_settings[key] = await held.enter_async_context(connecting)
            by_source[source.name] = by_settings[key]
        yield by_source


async def teach(teachers: Mapping[str, TeacherServer], group: Group) -> None:
    if (teacher := teachers.get(group.source.name)) is None:
        return
    rollouts = [rollouts_of(group, episode) for episode in group.episodes]
    scored = iter(await teacher.score(list(itertools.chain.from_iterable(rollouts))))
    group.episodes = [
        replace(episode, taught=list(itertools.islice(scored, len(own))))
        for episode, own in zip(group.episodes, rollouts, strict=True)
    ]
