"""What one more sampled token costs on the host, at each hop from the server to the trainer.

Each figure is the difference between a step of long rollouts and a step of short ones, over the difference in tokens.
The API process is a real server's. The later hops need more tokens than a CPU can sample, so a proxy lengthens that
server's replies with tokens and masks of SmolLM2. In the arm "plain" the proxy also strikes out what a request asks
for to save time, which leaves vLLM's own logprobs, a message from the engine for every step, and masks to decode.
"""

import base64
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import benchlib
import numpy as np
import torch

from prime_rl.configs.shared import RandomModelConfig
from prime_rl.inference.sampler import sample
from prime_rl.orchestrator.workers.forking import Fork
from prime_rl.rollouts.batch import Shard, read_batch
from prime_rl.tiny_model import save_random_model
from prime_rl.trainer.batch import check_rollouts
from prime_rl.trainer.heads import SampledTokens
from prime_rl.transport.wire import mask_seal

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.orchestrating import play, probe, proxy, settings
from tests.integration.servers import GENERATE_ROUTE, Server, local_folder, start_server

PROMPTS = [f"Write a very long story about {what}." for what in ("a lighthouse", "a fox", "a city", "two sisters")]
ARMS, SHORT, VOCAB_SIZE = ("ours", "plain"), 4, 49_152
API = "vLLM's API process, CPU microseconds"
SERIAL = "The orchestrator's event loop, CPU microseconds"
ORCHESTRATOR = "The orchestrator's process, CPU microseconds"
TARGETS = {API: 20, SERIAL: 0.5, ORCHESTRATOR: 1}

Figures = dict[str, float]


def cpu_s(pid: int) -> float:
    """Linux gives each process a clock, which counts in nanoseconds where /proc counts in hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2)


def step_settings(rollouts: int, tokens: int, top_k: int = benchlib.TOP_K):
    sampling = {"top_p": benchlib.TOP_P, "top_k": top_k, "max_completion_tokens": tokens}
    prompts = [f"{number}. {PROMPTS[number % len(PROMPTS)]}" for number in range(rollouts)]
    return settings(probe(*prompts), sampling=sampling, batch_size=rollouts, group_size=8)


def serve_step(server: Server, folder: Path, arm: str, rollouts: int, tokens: int, top_k: int) -> Figures:
    def strike_out(request: dict) -> None:
        for key in ("logprobs", "hold_s") if arm == "plain" else ():
            del request["sampling_params"]["extra_args"][key]

    with proxy(server, rewrite=strike_out) as between:
        tokens_before, before = server.metric("vllm:generation_tokens_total"), cpu_s(server.process.pid)
        play(server, folder, step_settings(rollouts, tokens, top_k), seq_len=tokens + 128, servers=[between.url])
        spent = cpu_s(server.process.pid) - before
    return {"tokens": server.metric("vllm:generation_tokens_total") - tokens_before, API: 1e6 * spent}


@cache
def long_choice(arm: str, tokens: int, variant: int) -> bytes:
    """The fields of a choice, as JSON with no braces. Variants differ in their first token, and so in their reward."""
    drawn, rows = smollm2_draws(), (np.arange(tokens) + 64 * variant) % 2048
    ids, logprobs, masks = drawn.tokens.numpy()[rows], drawn.logprobs.numpy()[rows], drawn.masks.take(rows)
    fields = {"token_ids": ids.tolist(), "sampling_mask": masks.to_base64()}
    if arm == "ours":
        fields |= {"logprobs": base64.b64encode(logprobs).decode(), "mask_seal": mask_seal(masks.to_bytes(), ids)}
    else:
        each = [{"token_id": t, "logprob": p, "rank": 1} for t, p in zip(ids.tolist(), logprobs.tolist(), strict=True)]
        fields["logprobs"] = {"content": [entry | {"top_logprobs": [entry]} for entry in each]}
    return json.dumps(fields, separators=(",", ":")).encode()[1:-1]


@cache
def smollm2_draws():
    logits = benchlib.smollm2_logits(2048)
    logits[:, :17] = -torch.inf  # its special tokens, at which a reply would end
    return sample(logits, top_k=benchlib.TOP_K, top_p=benchlib.TOP_P, seeds=np.arange(2048))


@contextmanager
def lengthening(server: Server, arm: str, tokens: int) -> Iterator[str]:
    """The address of a proxy in a process of its own, whose time is thus not counted."""
    choices = [long_choice(arm, tokens, variant) for variant in range(8)]

    def lengthen(route: str, request: dict, reply: bytes) -> bytes | None:
        if route != GENERATE_ROUTE:
            return None
        (choice,) = json.loads(reply)["choices"]
        rest = json.dumps({key: choice[key] for key in ("finish_reason", "weight_versions")}).encode()
        return b'{"choices":[{%b,%b]}' % (choices[int(request["request_id"].split("-")[2])], rest[1:])

    def run() -> None:
        with proxy(server, lengthen) as between:
            theirs.send(between.url)
            theirs.recv()

    ours, theirs = multiprocessing.Pipe()
    (child := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    try:
        yield ours.recv()
    finally:
        child.kill()
        child.join()


def carry_step(server: Server, folder: Path, arm: str, rollouts: int, tokens: int) -> Figures:
    workers_s, kill = [], Fork.kill

    def count_and_kill(fork: Fork) -> None:
        workers_s.extend(cpu_s(each.pid) for each in fork.keeper.children())
        kill(fork)

    with lengthening(server, arm, tokens) as url, mock.patch.object(Fork, "kill", count_and_kill):
        loop_s, own_s = time.thread_time(), time.process_time()
        run = play(server, folder, step_settings(rollouts, 1), seq_len=tokens + 128, servers=[url])
        loop_s, own_s = time.thread_time() - loop_s, time.process_time() - own_s

    started = time.thread_time()
    batch = read_batch(run.batch(1))
    check_rollouts(Shard.of(batch), VOCAB_SIZE, tokens + 128)
    count = len(SampledTokens(batch.rollouts, torch.device("cpu")).ids)
    trainer_s, size = time.thread_time() - started, run.batch(1).stat().st_size
    run.batch(1).unlink()
    return {
        "tokens": count,
        SERIAL: 1e6 * loop_s,
        ORCHESTRATOR: 1e6 * own_s,
        "The environments' workers, CPU microseconds": 1e6 * sum(workers_s),
        "A trainer rank reads and checks, CPU microseconds": 1e6 * trainer_s,
        "Ids in a mask": sum(int(rollout.masks.counts.sum()) for rollout in batch.rollouts),
        "Packed masks, bytes": sum(len(rollout.masks.to_bytes()) for rollout in batch.rollouts),
        "Decoded masks, bytes": sum(rollout.masks.nbytes for rollout in batch.rollouts),
        "The whole reply, bytes": rollouts * statistics.fmean(len(long_choice(arm, tokens, at)) for at in range(8)),
        "The batch file, bytes": size,
    }


def compare(title: str, step, scratch: str, rounds: int, rollouts: int, tokens: int, *more: int) -> None:
    def run(arm: str, length: int) -> Figures:
        return step(Path(tempfile.mkdtemp(dir=scratch)), arm, rollouts, length, *more)

    run(ARMS[0], SHORT)
    costs: dict[str, list[Figures]] = {arm: [] for arm in ARMS}
    for _ in range(rounds):
        short = run(ARMS[0], SHORT)
        for arm in ARMS:
            long = run(arm, tokens)
            extra = long.pop("tokens") - short["tokens"]
            costs[arm].append({name: (long[name] - short[name]) / extra for name in long})

    print(f"\n{title}: {rollouts} rollouts of up to {tokens} tokens. The median, least and most for each token")
    print(f"\n| | {' | '.join(ARMS)} |\n|---|---|---|")
    for name in (ours := costs[ARMS[0]])[0]:
        values = ([cost[name] for cost in costs[arm]] for arm in ARMS)
        cells = (f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in values)
        print(f"| {name} | {' | '.join(cells)} |")
    print()
    for name in filter(ours[0].get, TARGETS):
        ratio = statistics.median(cost[name] for cost in ours) / TARGETS[name]
        benchlib.verdict(f"{name}, against {TARGETS[name]}", ratio, at_most=1)


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--hops", nargs="+", choices=["server", "later"], default=["server", "later"])
    parser.add_argument("--smollm2", action="store_true", help="serve SmolLM2, and not a small random model")
    sizes = {"type": int, "nargs": 2, "metavar": ("ROLLOUTS", "TOKENS")}
    parser.add_argument("--served", default=[32, 384], help="the size of a step that is sampled", **sizes)
    parser.add_argument("--carried", default=[128, 8192], help="and of one that is lengthened", **sizes)
    args = parser.parse_args()
    print(benchlib.hardware(args.device))
    with tempfile.TemporaryDirectory() as scratch:
        model, top_k = benchlib.MODEL, benchlib.TOP_K
        if not args.smollm2:  # its steps are as short as a GPU's, and at this top-k its masks are as large as SmolLM2's
            model, top_k = Path(scratch, "model"), 70
            save_random_model(RandomModelConfig(vocab_size=VOCAB_SIZE, num_layers=1, hidden_size=64), model)
        on_cpu = args.device == "cpu"
        env, dtype = {"PRIME_RL_CPU": str(int(on_cpu))}, "float32" if on_cpu else "bfloat16"
        with start_server(model, dtype=dtype, kv_cache_bytes=2**30, env=env) as server:
            if "server" in args.hops:
                compare("Sampled", lambda *step: serve_step(server, *step), scratch, args.rounds, *args.served, top_k)
            if "later" in args.hops:
                worded = replace(server, model=str(local_folder(benchlib.MODEL)))  # for its tokenizer
                compare("Lengthened", lambda *step: carry_step(worded, *step), scratch, args.rounds, *args.carried)


if __name__ == "__main__":
    main()
