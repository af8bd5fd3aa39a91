"""A weight update of SmolLM2-135M in bfloat16 after a real AdamW step: by default, and with whole weights.

Each way has a server of its own. The clock runs from the end of the optimiser's step to the next sampled token, and
the pause is what the server logs. The first two updates, a whole one and the first delta, are shown apart.
"""

import itertools
import re
import statistics
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import benchlib

from prime_rl import Trainer
from prime_rl.configs.shared import MAX_DELTA_SHARE
from prime_rl.run.folder import RunFolder, prune_broadcasts
from prime_rl.trainer.state.broadcaster import Broadcaster

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.servers import Server, start_server

ARMS = {"default": MAX_DELTA_SHARE, "whole": 0}
TEXTS = itertools.cycle((Path(__file__).parents[1] / "LICENSE").read_text().split("\n\n"))


def step(trainer: Trainer, lr: float, texts: Iterable[str] = TEXTS) -> None:
    answers = [" ".join(text.split()[:60]) for text in itertools.islice(texts, 4)]
    chats = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": each}] for each in answers]
    trainer.forward_backward(chats, loss="cross_entropy")
    trainer.optim_step(lr)


def update(broadcaster: Broadcaster, server: Server, version: int, max_share: float) -> dict[str, float]:
    folder, started = RunFolder(server.weights_dir), time.perf_counter()
    size = broadcaster.publish(folder.broadcast(version), max_share=max_share)
    written = time.perf_counter()
    assert not server.update_weights(version, folder.broadcast(version)).raise_for_status().json()["unproven"]
    server.generate([20], max_tokens=1)
    seconds = {"to the next token": time.perf_counter() - started, "of which the trainer": written - started}
    prune_broadcasts(folder.broadcasts, version - 1)
    pause_ms = int(re.findall(r"after a pause of (\d+) ms", server.log.read_text())[-1])
    return {
        "MiB": size / 2**20,
        **{f"ms {name}": 1e3 * each for name, each in seconds.items()},
        "ms of pause": pause_ms,
    }


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=7)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-6, 2e-5, 1e-3])
    options = parser.parse_args()
    trainer = Trainer(benchlib.MODEL, dtype="bfloat16", device=options.device)
    with ExitStack() as stack:
        arms = {name: (Broadcaster(trainer.policy), stack.enter_context(start_server(benchlib.MODEL))) for name in ARMS}

        def take_turns(lr: float) -> dict[str, dict[str, float]]:
            step(trainer, lr)
            order = list(ARMS)[:: 1 if trainer.step % 2 else -1]
            found = {name: update(*arms[name], trainer.step, ARMS[name]) for name in order}
            prompt = {"prompt": list(range(20, 40)), "max_tokens": 8, "temperature": 0, "logprobs": 1}
            first, second = (server.generate(**prompt)["logprobs"] for _, server in arms.values())
            assert first == second, "the two servers differ"
            return found

        print(benchlib.hardware(options.device))
        for _ in range(2):
            print(
                f"Update {trainer.step + 1}:", {k: round(v, 1) for k, v in take_turns(options.lr[0])["default"].items()}
            )
        for lr in options.lr:
            rounds = [take_turns(lr) for _ in range(options.rounds)]
            print(f"\n| At a rate of {lr:g} | Default | Whole | Ratio |\n|---|---|---|---|")
            for what in rounds[0]["whole"]:
                ours, whole = ([each[name][what] for each in rounds] for name in ARMS)
                cells = [
                    f"{statistics.median(each):.4g} ({min(each):.4g} to {max(each):.4g})" for each in (ours, whole)
                ]
                print(f"| {what} | {' | '.join(cells)} | {statistics.median(whole) / statistics.median(ours):.2f}x |")


if __name__ == "__main__":
    main()
