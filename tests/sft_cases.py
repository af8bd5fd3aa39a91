"""Fine-tuning in a run folder, without the launcher."""

import shutil
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from prime_rl.configs.commands import SFTConfig
from prime_rl.configs.tree import merge
from prime_rl.trainer.sft import run_fine_tuning
from tests.trainer_cases import chat, make_run, metrics_of

SMALL_MODEL = Path(__file__).parent / "stored/v2/weights"  # one layer
# The fourth is longer than `data.seq_len`.
CHATS = [chat("ab", "ba"), chat("abd", "dba", "xy", "yxz"), chat("abcd", "dcba"), chat("a", "b" * 29), chat("q", "q")]
HELD_OUT = [chat("xyz", "zyx"), chat("no", "on", "up", "pu"), chat("hello there", "ereht olleh")]
SETTINGS = {
    "max_steps": 4,
    "optim": {"lr": 1e-3},
    "data": {"seq_len": 32, "batch_size": 2},
    "val": {"interval": 1, "eval_on_start": True, "data": {"seq_len": 64}},
    "ckpt": {"interval": 2},
}


def sft_run(path, model, /, *, conversations=None, start_step=0, eval_steps=(), **settings):
    config = SFTConfig(**merge(SETTINGS, settings))
    run = make_run(path, model, max_steps=config.max_steps, ckpt=config.ckpt, start_step=start_step)
    run_fine_tuning(config, run, conversations or cycle(CHATS), iter(HELD_OUT), eval_steps)
    return run


def fine_tune(model, output, conversations, /, dtype="float32", seq_len=32, **settings):
    """Run `sft`'s loop, keep only its weights, in `output`, and return each step's metrics."""
    config = SFTConfig(seq_len=seq_len, **settings)
    with TemporaryDirectory() as scratch:
        run = make_run(Path(scratch), model, dtype=dtype, max_steps=config.max_steps)
        run_fine_tuning(config, run, conversations)
        shutil.copytree(run.folder.weights, output, dirs_exist_ok=True)
        return [metrics_of(run, step) for step in range(1, config.max_steps + 1)]
