"""A user's script under torchrun, with no main guard: LoRA on a mixture of experts. It reports, and then waits."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from prime_rl import Sampler, Trainer
from prime_rl.errors import UserError


def state():
    return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()]


def error_of(*arguments, **sampling):
    try:
        sampler.sample(*arguments, **sampling)
    except UserError as error:
        return str(error)


model, folder, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
trainer = Trainer(model, dtype="float32", lora={"rank": 4})
before = state()
sampler = Sampler(model, dtype="float32", kv_cache_bytes=2**24, output_dir=folder / "updates")
report = {"pid": os.getpid(), "unchanged": state() == before, "steps": []}
for _ in range(2):
    (group,) = sampler.sample(["abc"], n=4, top_p=0.9, max_completion_tokens=6, mask_logprobs=True, seed=1)
    scored = trainer.forward(group)
    report["steps"].append(
        {
            "samples": [[each.text, each.logprobs.tolist(), each.masks.to_lists()] for each in group],
            "fields": sorted(group[0].fields),
            "version": group[0].policy_version,
            "gap": max(abs(own.numpy() - each.logprobs).max().item() for own, each in zip(scored, group, strict=True)),
        }
    )
    trainer.forward_backward(group, [1.0, -1.0, 1.0, -1.0])
    trainer.optim_step(lr=1e-2)
    sampler.update_weights(trainer)
report["errors"] = [error_of([f"rank {rank}"]), error_of([[10**6]])]
# A fork that outlives the script, as a data loader's worker may, must not keep the server alive.
fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
fork.start()
(folder / f"{rank}.part").write_text(json.dumps(report | {"fork": fork.pid}))
(folder / f"{rank}.part").rename(folder / f"{rank}.json")
time.sleep(600)
