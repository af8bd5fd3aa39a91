"""Scripted episodes, against replies in which each route tells the token that was read and the call that read it."""

import asyncio
import base64
import json
from types import SimpleNamespace

import numpy as np
import pytest

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.orchestrator.client.generation import RequestFailed, join_chunks, parse_reply
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.runner import GroupRunner
from prime_rl.orchestrator.workers.protocol import Call, Done
from prime_rl.rollouts.episodes import Episode
from prime_rl.rollouts.fields import npy_header

FAILS, AGAIN = 99, None
TASK = SimpleNamespace(data=SimpleNamespace(system_prompt=None, prompt="task", prompt_text="task"))


class Client:
    """Call N is answered with the tokens 10 N and 10 N + 1."""

    version = 0

    def __init__(self):
        self.calls = self.rows_sent = 0

    async def generate(self, request, _affinity):
        self.calls += 1
        if FAILS in request.prompt_ids:
            raise RequestFailed("refused")
        params, tokens = (
            json.loads(request.body("salt", False))["sampling_params"],
            [10 * self.calls + i for i in (0, 1)],
        )
        read = [*request.prompt_ids, tokens[0]][params.get("routed_experts_prompt_start", 0) :]
        rows = np.uint8([[[token, self.calls]] for token in read])
        self.rows_sent += len(rows)
        choice = {
            "token_ids": tokens,
            "logprobs": {"content": [{"logprob": -1.0}] * 2},
            "finish_reason": "stop",
            "routed_experts": base64.b64encode(npy_header("|u1", rows.shape) + rows.tobytes()).decode(),
        }
        return join_chunks(request, parse_reply(json.dumps({"choices": [choice]}).encode()), 128, 0)


def run_script(script, agents):
    """The script has each call's prompt and `after`. At an `AGAIN` its worker is lost, and it starts anew."""

    async def run_episode(_group, call_model):
        number = 0
        for call in script:
            number = 0 if call is AGAIN else number + 1
            if number:
                await asyncio.gather(call_model(Call(number, call[0], 2, (), call[1])), return_exceptions=True)
        return Done(1, [Episode(str(calls), calls=calls, reward=1.0) for calls in agents])

    sampling = TrainSamplingConfig(top_p=1.0, routed_experts=True)
    client, group = Client(), Group(Source("source", 1, None, sampling=sampling), TASK, 0, {})
    runner = GroupRunner(client, SimpleNamespace(run_episode=run_episode), SimpleNamespace(stop_token_ids=[]), {}, 1)
    episodes = asyncio.run(runner.run_member(group, 0))
    return client, episodes, [rollout for episode in episodes for rollout in group.rollouts(episode)]


FIRST, SECOND = [1, 2], [1, 2, 10, 11, 3]
CASES = {
    "three turns": ([(FIRST, 0), (SECOND, 1), ([*SECOND, 20, 21], 2)], [[1, 2, 3]], ["11122233"]),
    "a rewritten history": ([(FIRST, 0), ([1, 2, 10], 1), ([1, 2, 10, 20, 21], 2)], [[1, 2, 3]], ["111", "222233"]),
    "a call that is made again": ([(FIRST, 0), ([*SECOND, FAILS], 1), (SECOND, 1)], [[1, 3]], ["111333"]),
    "two calls at once": ([(FIRST, 0), (SECOND, 1), (SECOND, 1)], [[1, 2, 3]], ["111222", "111333"]),
    "another agent's history": ([(FIRST, 0), (SECOND, 0)], [[1], [2]], ["111", "222222"]),
    "a second try that goes another way": (
        [(FIRST, 0), (SECOND, 1), AGAIN, (FIRST, 0), ([1, 4], 1)],
        [[1, 2]],
        ["333", "444"],
    ),
}


@pytest.mark.parametrize(("script", "agents", "readers"), CASES.values(), ids=CASES)
def test_each_token_has_the_routes_of_its_agents_first_turn_that_read_it(script, agents, readers):
    *_, rollouts = run_script(script, agents)
    for rollout, expected in zip(rollouts, readers, strict=True):
        tokens, calls = rollout.fields["routed_experts"][:, 0].T.tolist()
        assert (tokens, "".join(map(str, calls))) == (rollout.token_ids[:-1].tolist(), expected)


def test_each_row_is_sent_and_held_once():
    client, (episode,), (rollout,) = run_script(*CASES["three turns"][:2])
    assert client.rows_sent == len(rollout.token_ids) - 1
    *earlier, last = (turn.completion.fields["routed_experts"] for turn in episode.turns)
    assert all(np.shares_memory(rows, last) for rows in earlier)
