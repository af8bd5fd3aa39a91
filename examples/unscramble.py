"""A multi-turn environment: find a scrambled word in three guesses, with a hint after each."""

import random
from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["UnscrambleEnv", "UnscrambleTaskset"]

WORDS = ["garden", "planet", "silver", "window", "basket", "orange", "candle", "forest", "bridge", "monkey"]
GUESSES = 3


class Puzzle(vf.TaskData):
    word: str


class UnscrambleTask(vf.Task[Puzzle]):
    @vf.reward
    async def closeness(self, trace: vf.Trace) -> float:
        """The best guess counts, a little less for each guess that came before it."""
        guesses = [(message.content or "").strip() for message in trace.assistant_messages]
        return max(0.9**n * SequenceMatcher(None, guess, self.data.word).ratio() for n, guess in enumerate(guesses))


class UnscrambleTaskset(vf.Taskset[UnscrambleTask]):
    def load(self):
        rng = random.Random(0)
        for word in WORDS * 20:
            letters = "".join(rng.sample(word, len(word)))
            yield UnscrambleTask(Puzzle(prompt=f"Unscramble: {letters}", word=word), self.config.task)


class UnscrambleEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as game:
            reply = await game.turn()
            for known in range(1, GUESSES):
                if reply.terminated or reply.last_reply == task.data.word:
                    return
                reply = await game.turn(f"No. It starts with {task.data.word[:known]}.")
