"""Check each GPU path of the trainer, and each Triton kernel, against plain torch, time it, and print a table.

It runs from a checkout with torch 2.11 or later, and needs no vLLM, network or download: models have Qwen3-0.6B's
shapes and random weights. `--device cpu` tries the script itself, at small sizes and with Triton's interpreter.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path[1:1] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("src", "benchmarks")]
sys.modules["vllm"] = None  # type: ignore[assignment]  # so that it is the same run with and without vLLM
os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", default=[], metavar="CHECK", help="as the table names them")
    parser.add_argument("--skip", nargs="+", default=[], metavar="CHECK")
    parser.add_argument("--limit-s", type=float, default=480, help="no check starts after this many seconds")
    options = parser.parse_args()
    if options.device == "cpu":  # torch and Triton read these as they are imported
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    import benchlib
    import torch
    from gpu_checks import attention, kernels, training
    from gpu_checks.common import COLUMNS, FULL, SMALL, Bench, Unavailable

    checks = kernels.CHECKS | attention.CHECKS | training.CHECKS
    if unknown := [name for name in options.only + options.skip if name not in checks]:
        parser.error(f"there is no check {unknown[0]}. The checks: {', '.join(checks)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script without one, pass --device cpu")
    print(f"{benchlib.hardware(options.device)}, torch {torch.__version__}\n")
    print(f"| Check | Result | {' | '.join(COLUMNS)} |\n{'|---' * (2 + len(COLUMNS))}|")
    failed = []
    with TemporaryDirectory() as folder:
        bench = Bench(options.device, FULL if options.device == "cuda" else SMALL, Path(folder))
        for name in [name for name in options.only or checks if name not in options.skip]:
            try:
                if time.monotonic() - started > options.limit_s:
                    raise TimeoutError("not started, since --limit-s has passed")
                torch.manual_seed(0)
                result = checks[name](bench)
                cells = ["ok" if result.holds else "FAILED", *result.cells()]
            except Unavailable as reason:
                cells = [f"not run: {reason}"]
            except Exception as error:  # on a borrowed GPU, one fault must not cost all the other figures
                traceback.print_exc()
                cells = [f"FAILED: {type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"]
            failed += [name] if cells[0].startswith("FAILED") else []
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            if options.device == "cuda":
                gc.collect()
                torch.cuda.empty_cache()
    print(f"\nThat took {time.monotonic() - started:.0f} s.")
    if failed:
        sys.exit(f"To run those that failed again: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
