"""A weight update during long requests to SmolLM2-135M: they compute their KV cache again, or they keep it.

The update is one AdamW step, and comes half way through the answers. The mismatch KL is between the sampler and the
trainer with the new weights, with no truncation. The earlier tokens show what a step of lag gives anyway.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import benchlib
import numpy as np
from bench_weight_update import step

from prime_rl import Trainer
from prime_rl.rollouts.batch import Rollout
from prime_rl.transport.wire import WEIGHTS_ROUTE

sys.path.insert(0, str(ROOT := Path(__file__).parents[1]))
from tests.integration.reference import served_logprobs
from tests.integration.servers import Server, start_server

ARMS = {"computed again": False, "kept": True}


def sample_through_update(
    server: Server, prompts: list[list[int]], tokens: int, old: Path, new: Path, keep_cache: bool
) -> tuple[float, list[dict]]:
    """The seconds from the update to the last token, and the replies."""
    server.update_weights(1, old).raise_for_status()
    half_way = server.metric("vllm:generation_tokens_total") + len(prompts) * tokens / 2
    sampling = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "seed": 0}
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = [pool.submit(server.generate, prompt, **sampling) for prompt in prompts]
        while server.metric("vllm:generation_tokens_total") < half_way:
            time.sleep(0.2)
        started, update = time.perf_counter(), {"version": 2, "path": str(new), "keep_cache": keep_cache}
        server.http.post(WEIGHTS_ROUTE, json=update).raise_for_status()
    return time.perf_counter() - started, [reply.result() for reply in replies]


def mismatch_kls(trainer: Trainer, prompts: list[list[int]], replies: list[dict]) -> list[np.ndarray]:
    """For the tokens before the update, and for those after it."""
    sides: list[list[np.ndarray]] = [[], []]
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, logprobs = np.int32(prompt + reply["token_ids"]), served_logprobs(reply).numpy()
        rollout = Rollout(ids, np.arange(len(ids)) >= len(prompt), logprobs, None, 1.0, 0.0, 0.0, 0, 0, "")
        log_ratio = trainer.forward([rollout])[0].numpy() - logprobs
        for side, span in zip(sides, reply["weight_versions"], strict=True):
            side.append((np.expm1(log_ratio) - log_ratio)[span["start"] : span["end"]])
    return [np.concatenate(side) for side in sides]


def main() -> None:
    parser = benchlib.parser(__doc__)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-6, 1e-4], help="a round for each")
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--context", type=int, default=8000, help="tokens in each request at the update")
    parser.add_argument("--tokens", type=int, default=360, help="in each answer")
    options = parser.parse_args()
    trainer = Trainer(benchlib.MODEL, device=options.device)
    text = trainer.tokenizer.encode("\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
    length = options.context - options.tokens // 2
    prompts = [text[number * length : (number + 1) * length] for number in range(options.requests)]
    print(f"{benchlib.hardware(options.device)}\n")
    print("| Rate | KV cache | Seconds after the update | Tokens then | Their mismatch KL | That of those before |")
    print("|---|---|---|---|---|---|")
    dtype, cache_bytes = benchlib.fastest_dtype(options.device), options.requests * 2**29
    with start_server(benchlib.MODEL, dtype=dtype, kv_cache_bytes=cache_bytes) as server:
        server.http.timeout = 3600
        for lr in options.lr:
            trainer.save_weights(old := server.weights_dir / f"before_{lr}", delta=True)
            step(trainer, lr)
            trainer.save_weights(new := server.weights_dir / f"after_{lr}", delta=True)
            for name, keep_cache in ARMS.items():
                seconds, replies = sample_through_update(server, prompts, options.tokens, old, new, keep_cache)
                before, after = mismatch_kls(trainer, prompts, replies)
                print(f"| {lr:g} | {name} | {seconds:.1f} | {len(after)} | {after.mean():.1e} | {before.mean():.1e} |")


if __name__ == "__main__":
    main()
