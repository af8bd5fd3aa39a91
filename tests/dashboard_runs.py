"""A made-up run with transcripts and a batch, for the dashboard's tests."""

import shutil
from pathlib import Path

import numpy as np

from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout, write_batch
from prime_rl.rollouts.transcripts import Transcript, write_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import EVAL_REWARD, INITIAL_EVAL_REWARD, REWARD
from prime_rl.run.reports import Sample
from tests.stored_runs import store_run

STORED = Path(__file__).parent / "stored"
HOSTILE = """</div>"'><script>document.title='x'</script><img src=x onerror=alert(1)><b id=injected>&amp;<!--"""
CALL = {"id": "call_0", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}


def ids(text):
    """In the stored runs' tokenizer, which has a token for each character."""
    return [ord(character) - 22 for character in text]


def transcript(group, reply, reward, prompt="What is 2+3?", between=(), **keys):
    messages = [{"role": "user", "content": prompt}, *between, {"role": "assistant", "content": reply}]
    defaults = {"source": "sums", "task": {"answer": "5", "seed": 2**60 + 1}, "finish_reason": "stop"}
    return Transcript(group=group, messages=messages, reward=reward, **defaults | keys)


TOOL_USE = [
    {"role": "assistant", "content": None, "reasoning_content": "Use the tool.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_0", "content": "5"},
]
TRANSCRIPTS = [
    transcript(
        7, "6\n", 0.0, advantage=-0.5, episode=0, rewards={"correct": 0.0, "short": None}, finish_reason="length"
    ),
    transcript(7, "5", 1.0, between=TOOL_USE, advantage=0.5, episode=1, rewards={"correct": 1.0, "short": 0.25}),
    transcript(7, "", None, dropped="error", detail="ValueError: no digits"),
    *[transcript(8, 'Die "Straße"', 0.75, advantage=0.0, detail="no signal", source="words")] * 2,
    transcript(9, HOSTILE, 0.25, prompt=HOSTILE, task={HOSTILE: HOSTILE}, rewards={HOSTILE: 1}, malformed_tool_calls=1),
]


def _put_a_folder_at(path):
    """Unlike a file's mode, this keeps root from reading it too."""
    path.unlink()
    path.mkdir()


DAMAGES = {  # each with what its notice says
    "metrics": (lambda folder: _put_a_folder_at(folder.metrics), "metrics.jsonl: Is a directory"),
    "config": (lambda folder: _put_a_folder_at(folder.config), "resolved.toml"),
    "syntax": (lambda folder: folder.config.write_text("["), "resolved.toml is damaged"),
    "type": (lambda folder: folder.config.write_text('max_steps = "6"'), "max_steps"),
    "shape": (lambda folder: folder.config.write_text("orchestrator = 3"), "resolved.toml is damaged"),
    "marker": (lambda folder: folder.marker.write_text("[]"), "run.json is missing or damaged"),
}


def sequence(episode, prompt, reply, masks, *, with_probabilities=True):
    """`masks` has, for each character of the reply, each candidate's probability."""
    probabilities = [mask[each] for mask in masks for each in sorted(mask)]
    return Rollout(
        token_ids=np.array(ids(prompt + reply), np.int32),
        sampled=np.arange(len(prompt + reply)) >= len(prompt),
        logprobs=np.log([mask[each] for mask, each in zip(masks, reply, strict=True)], dtype=np.float32),
        masks=SamplingMasks.from_lists([ids(mask) for mask in masks], 128),
        temperature=1.0,
        advantage=TRANSCRIPTS[episode].advantage,
        reward=TRANSCRIPTS[episode].reward,
        policy_version=0,
        group=7,
        source="sums",
        episode=episode,
        fields={"mask_logprobs": np.log(probabilities) - 1} if with_probabilities else {},  # to be normalised again
    )


def store_readable_run(path, **keys):
    """Step 1 has only samples left, step 2 transcripts, and step 3 its batch too. Evals are at steps 0 and 3."""
    rows = [{REWARD: 0.1, INITIAL_EVAL_REWARD: 0.2}, {REWARD: 0.3}, {REWARD: 0.5, EVAL_REWARD: 0.6, "optim/lr": 0.01}]
    rows[0]["eval/initial/reward/stderr"], rows[2]["eval/reward/stderr"] = 0.03, 0.04
    samples = [Sample("sums", "What is 1+1?", "two", 1.0)]
    folder = RunFolder(store_run(path, rows, samples=samples, trainer={"keep_batches": 1}, **keys))
    shutil.copytree(STORED / "v2/weights", folder.weights, ignore=shutil.ignore_patterns("*.safetensors"))
    for step in (2, 3):
        write_transcripts(folder.transcript(step), TRANSCRIPTS)
    for step in (0, 3):
        evals = [transcript(0, "five", 0.0), transcript(0, "5", 1.0, sampling="greedy")]
        write_transcripts(folder.transcript(step, is_eval=True), evals)
    rollouts = [
        sequence(0, "2+3", "6", [{"5": 0.75, "6": 0.25}], with_probabilities=False),
        sequence(1, "2+3", "a", [{"a": 1.0}]),
        sequence(1, "=", " 5", [{" ": 0.5, "!": 0.5}, {"4": 0.1, "5": 0.3, "6": 0.6}]),
    ]
    write_batch(folder.batch(3), Batch(3, rollouts))
    return folder
