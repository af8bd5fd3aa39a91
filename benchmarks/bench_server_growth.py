"""The server's time and memory on SmolLM2, at ten times the requests and at ten times the completion length."""

import sys
from pathlib import Path

import benchlib
import psutil
from bench_serving import chat_prompts, served

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.servers import local_folder, start_server

REQUESTS, TOKENS = 8, 16
ARMS = {"ten times the requests": (10 * REQUESTS, TOKENS), "ten times the length": (REQUESTS, 10 * TOKENS)}


def main() -> None:
    args = benchlib.parser(__doc__, rounds=3).parse_args()
    folder, env = local_folder(benchlib.MODEL), {"PRIME_RL_CPU": str(int(args.device == "cpu"))}
    with start_server(folder, kv_cache_bytes=2**28, env=env) as server:
        api = psutil.Process(server.process.pid)
        arms, memory = {}, {}
        for name, (requests, tokens) in {"base": (REQUESTS, TOKENS), **ARMS}.items():
            arms[name] = served(server, chat_prompts(folder, requests), tokens, stream=False, form="packed")
            arms[name]()
            memory[name] = sum(each.memory_info().rss for each in (api, *api.children())) / 2**20
        timings = benchlib.interleave(arms, args.rounds, args.device)

    benchlib.report(f"Serving, from a base of {REQUESTS} requests x {TOKENS} tokens", timings, args.device)
    print("Resident after each:", ", ".join(f"{name} {mib:.0f} MiB" for name, mib in memory.items()))
    for name in ARMS:
        benchlib.verdict(f"Time at {name}", timings[name].median / timings["base"].median, at_most=10)


if __name__ == "__main__":
    main()
