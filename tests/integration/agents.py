"""Agents, rewards and a curriculum, as users write them."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

ONE_OF = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"], "additionalProperties": False}


def user(text):
    return [{"role": "user", "content": text}]


def plain(client, model, prompt, answer, log_extra):
    """Five calls: a streamed one, its continuation, two at once, and one after a summary in place of the history."""

    def ask(messages, **keys):
        return client.chat.completions.create(model=model, messages=messages, **keys).choices[0].message.content or ""

    stream = client.chat.completions.create(model=model, messages=user(prompt), stream=True, max_tokens=4)
    first = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
    ask([*user(prompt), {"role": "assistant", "content": first}, *user("More.")], max_tokens=4)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: ask(user("The same."), max_tokens=4), range(2)))
    last = ask(user("Summary."), extra_body={"structured_outputs": {"regex": "[a-z]{3}"}})
    log_extra("said", {"last": last, "answer": answer})
    return sum(map(ord, last)) / 1000


async def leaves_the_reward(client, model, messages, **columns):
    schema = {"type": "json_schema", "json_schema": {"name": "pick", "schema": ONE_OF}}
    create = client.chat.completions.create
    await asyncio.gather(*(create(model=model, messages=messages, max_tokens=3) for _ in range(2)))
    await create(model=model, messages=messages, response_format=schema)


def picked(completions, trajectories, log_extra):
    log_extra("roles", [[message["role"] for message in each] for each in trajectories])
    return [json.loads(text)["n"] if text.endswith("}") else len(text) / 100 for text in completions]


def flawed(client, model, prompt):
    reply = client.chat.completions.create(model=model, messages=user(prompt)).choices[0].message.content
    return {"0": lambda: 1 / 0, "1": lambda: "done"}.get(prompt[0], lambda: sum(map(ord, reply or "")))()


def endless(client, model, prompt):
    messages = user(prompt)
    while True:
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content or ""
        messages += [{"role": "assistant", "content": reply}, *user("Go on, and on, and on.")]


def ordinals(completions, log_extra):
    log_extra("feedback", [f"It had {len(text)} characters." for text in completions])
    return [sum(map(ord, text)) / 1000 for text in completions]


class Ladder:
    """Its state is changed by `choose` too, and is never saved."""

    def __init__(self, tasks, stride):
        self.count, self.stride, self.at, self.earned = len(tasks), stride, 0, 0.0

    def choose(self, rng):
        self.at += self.stride + rng.randrange(2) + int(1000 * self.earned) % 3
        return self.at % self.count

    def update(self, index, rewards):
        self.earned += sum(rewards)

    def metrics(self):
        return {"earned": self.earned}
