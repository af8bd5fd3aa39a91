"""The hints of self-distillation: what the policy reads before a rollout, in order to be its teacher."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prime_rl.configs.algorithm import HINT, AlgoConfig
from prime_rl.errors import UserError
from prime_rl.files.rows import plain_name
from prime_rl.models.chat import Chat
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.task_stream import fields_of, place_of
from prime_rl.rollouts.episodes import Drop, Episode
from prime_rl.rollouts.transcripts import ShownMessage, as_text


def add_hints(group: Group, chat: Chat, positions: int) -> None:
    """Give each episode its hint, if there is one. It is dropped if the two don't fit in the model's `positions`."""
    algo = group.source.algo
    rendered: dict[str, list[int]] = {"": []}

    def hinted(episode: Episode) -> Episode:
        if (hint := _hint(episode, group)) not in rendered:
            rendered[hint] = chat.render_system(_message(hint, algo))
        rollouts = group.rollouts(episode)
        leads = [chat.before(rendered[hint], rollout.token_ids) if hint else [] for rollout in rollouts]
        if max(len(lead) + len(each.token_ids) - 1 for lead, each in zip(leads, rollouts, strict=True)) > positions:
            return episode.drop(Drop("too_long", f"with its hint it is longer than the model's {positions} positions"))
        fields = [{"hint_ids": np.array(lead, np.int32)} for lead in leads]
        return replace(episode, teacher_fields=list(fields), extra=episode.extra | ({"hint": hint} if hint else {}))

    group.episodes = [episode if episode.dropped else hinted(episode) for episode in group.episodes]


def require_hints(source: Source, tasks: Sequence[Any], chat: Chat | None) -> None:
    """Refuse a source whose hints are missing, or a renderer that can't write one."""
    algo = source.algo
    if algo.demo_from == "task" and (bare := next((task for task in tasks if not _of_task(task, algo)), None)):
        raise UserError(
            f"{place_of(bare) or f'A task of {source.name}'} has no `{algo.hint_key}` for the teacher to read. "
            f"Fill it in, or set `algo.demo_key` to another of its fields: {', '.join(fields_of(bare)):.200}."
        )
    if chat:
        chat.render_system(_message("A hint.", algo))


def _message(hint: str, algo: AlgoConfig) -> str:
    return (algo.template or HINT).replace(HINT, hint)


def _hint(episode: Episode, group: Group) -> str:
    algo = group.source.algo
    if algo.demo_from == "task":
        return _of_task(group.task, algo)
    if algo.demo_from == "feedback":
        return episode.extra.get(algo.hint_key, "").strip()
    least = 1.0 if algo.demo_min_reward is None else algo.demo_min_reward
    others = (each for each in group.kept if each is not episode and each.agent == episode.agent)
    if not (successes := [each for each in others if each.reward is not None and each.reward >= least]):
        return ""
    messages = map(ShownMessage.of, max(successes, key=lambda each: each.reward or 0).messages[len(group.opening) :])
    replies = (message for message in messages if message.role == "assistant")
    return "\n".join(text for reply in replies for text in (reply.content, *map(str, reply.calls)) if text)


def _of_task(task: Any, algo: AlgoConfig) -> str:
    fields = {plain_name(name): value for name, value in fields_of(task).items()}
    value = fields.get(plain_name(algo.hint_key))
    return "" if value is None else as_text(value).strip()
