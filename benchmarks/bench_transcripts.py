"""All that transcripts cost, as a share of a step of tiny.toml.

The cost is below the noise between two runs, so each part is timed alone, on the rollouts of a real step.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import verifiers.v1 as vf

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchlib import hardware, interleave

from prime_rl.configs.orchestrator import TranscriptsConfig
from prime_rl.configs.shared import WandbConfig
from prime_rl.monitors.wandb_process import WandbProcess
from prime_rl.orchestrator.batching import add_advantages
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.transcripts import Transcriber
from prime_rl.orchestrator.workers.rendering import MessageLog, opening_of
from prime_rl.rollouts.episodes import Completion, Episode, Turn
from prime_rl.rollouts.transcripts import Transcript, read_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import read_metrics
from tests.integration.runs import run

TARGET = 0.03
KEPT_STEPS = 5000
MESSAGES = {"system": vf.SystemMessage, "user": vf.UserMessage, "assistant": vf.AssistantMessage}


class Row(vf.TaskData, extra="allow"):
    pass


def groups_of(transcripts: list[Transcript]) -> list[Group]:
    groups = {}
    for each in transcripts:
        task = vf.Task(Row(**each.task), vf.TaskConfig())
        group = groups.setdefault(each.group, Group(Source(each.source, 1, None), task, 0, {"": each.group}))
        ids = np.zeros(each.output_tokens, np.int32)
        turns = [Turn(ids, Completion(ids, np.float32(ids), None, False, 0), 0)]
        group.episodes.append(Episode(messages=each.messages, turns=turns, rewards=each.rewards, reward=each.reward))
    for group in groups.values():
        add_advantages(group)
    return list(groups.values())


def making_messages(groups: list[Group]) -> Callable[[], None]:
    """As the worker does, with their way to the orchestrator."""
    episodes = [episode for group in groups for episode in group.episodes]
    said = [[MESSAGES[each["role"]](content=each["content"]) for each in episode.messages] for episode in episodes]

    def make() -> None:
        for group in groups:
            opening_of(group.task)
        for episode, (*prompt, reply) in zip(episodes, said, strict=True):
            conversation = MessageLog()
            conversation.add_prompt(prompt)
            conversation.add(reply)
            msgspec.msgpack.decode(msgspec.msgpack.encode([conversation.messages, dict(episode.rewards)]))

    return make


def writing(groups: list[Group], content: bytes, folder: RunFolder) -> Callable[[], None]:
    """Into a full folder, so that each step deletes a file too."""
    folder.transcripts.mkdir(parents=True)
    for step in range(KEPT_STEPS):
        folder.transcript(step).write_bytes(content)
    transcriber = Transcriber(TranscriptsConfig(max_bytes=KEPT_STEPS * len(content)), folder)
    steps = itertools.count(KEPT_STEPS)

    def write() -> None:
        with transcriber.recording(next(steps), SimpleNamespace(taken=groups)):
            pass

    return write


def wandb_cpu_s(content: bytes, folder: RunFolder, config: WandbConfig, steps: int) -> float:
    """Of the W&B process and its service, for so many steps."""
    folder.transcripts.mkdir(parents=True)
    for step in range(1, steps + 1):
        folder.transcript(step).write_bytes(content)
    folder.metrics.write_text("".join(f'{{"step": {step}}}\n' for step in range(1, steps + 1)))
    before, process = psutil.Process().cpu_times(), WandbProcess("prime_rl.monitors.wandb_metrics", len, sys.exit)
    process.start(config, folder.path, "bench", "bench", {})
    process.finish(success=True)
    after = psutil.Process().cpu_times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a finished run of tiny.toml, in place of a new one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--wandb-steps", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tiny = RunFolder(arguments.run or run("rl", ["@", "reverse_text/tiny"], scratch).folder)
        step_s = statistics.median(row["time/step"] for row in read_metrics(tiny.metrics)[1:])
        content, transcripts = tiny.transcript(2).read_bytes(), read_transcripts(tiny.transcript(2))
        groups = groups_of(transcripts)
        arms = {
            "Making the messages": making_messages(groups),
            f"Writing the file, beside {KEPT_STEPS} others": writing(groups, content, RunFolder(Path(scratch, "full"))),
        }
        costs = {name: timing.seconds for name, timing in interleave(arms, arguments.rounds).items()}
        costs["W&B tables (CPU time)"] = tables = []
        for turn in range(arguments.rounds):
            on, off = (
                wandb_cpu_s(content, RunFolder(Path(scratch, f"{turn}{name}")), config, arguments.wandb_steps)
                for name, config in {
                    "on": WandbConfig(mode="offline"),
                    "off": WandbConfig(mode="offline", samples=0),
                }.items()
            )
            tables.append((on - off) / arguments.wandb_steps)
    print(f"{hardware('cpu')}\nA step: {step_s * 1e3:.0f} ms, {len(transcripts)} rollouts, {len(content)} bytes\n")
    print("| Part | A step: median (least to most) | Share |\n|---|---|---|")
    for name, seconds in costs.items():
        median, spread = statistics.median(seconds), f"{min(seconds) * 1e3:.2f} to {max(seconds) * 1e3:.2f}"
        print(f"| {name} | {median * 1e3:.2f} ms ({spread}) | {median / step_s:.2%} |")
    share = sum(map(statistics.median, costs.values())) / step_s
    print(f"\nIn all: {share:.2%} of a step (target under {TARGET:.0%}: {'met' if share < TARGET else 'MISSED'})")


if __name__ == "__main__":
    main()
