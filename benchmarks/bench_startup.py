"""From the start of `rl @ reverse_text/tiny` to its first rollout, against starting its vLLM server alone.

Both clocks stop at the same event: vLLM's own count of finished requests leaves 0. The lone server is sent one short
request as soon as it answers. The warm start is cached first.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from prime_rl.launcher.processes import ENVIRONMENT
from prime_rl.transport.wire import usable_port

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.runs import running, survivors

REQUEST = {"token_ids": [10, 11, 12], "sampling_params": {"max_tokens": 16, "top_p": 0.95, "top_k": 512}}


def seconds_to_first_rollout(command: str, output: Path) -> float:
    port, started = usable_port("127.0.0.1", None), time.perf_counter()
    arguments = ["@", "reverse_text/tiny", "--clean", "--inference.port", port]
    with running(command, arguments, output) as launch, httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:

        def finished_one() -> bool:
            with suppress(httpx.TransportError):
                if command == "inference":
                    http.post("/inference/v1/generate", json=REQUEST, timeout=60)
                return bool(re.search(r"^vllm:request_success_total\S* [1-9]", http.get("/metrics").text, re.MULTILINE))
            return False

        launch.wait_for(finished_one, timeout_s=600)
        elapsed_s, processes = time.perf_counter() - started, launch.descendants()
        launch.process.terminate()
        launch.process.wait()
    assert not survivors(processes, timeout_s=15)
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ.update(ENVIRONMENT)  # the lone server gets the tuning that `rl` gives its own
    times: dict[str, list[float]] = {"inference": [], "rl": []}
    with tempfile.TemporaryDirectory() as output:
        seconds_to_first_rollout("rl", Path(output))
        for _ in range(rounds):
            for command, seconds in times.items():
                seconds.append(seconds_to_first_rollout(command, Path(output)))
    for command, seconds in times.items():
        print(f"{command}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print(f"Ratio: {statistics.median(times['rl']) / statistics.median(times['inference']):.2f}x (target at most 1.2x)")


if __name__ == "__main__":
    main()
