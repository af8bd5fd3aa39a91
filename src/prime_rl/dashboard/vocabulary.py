"""The text of token ids, from a tokenizer that is already on this machine."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from prime_rl.compare.runs import read_settings
from prime_rl.configs.shared import ModelConfig
from prime_rl.dashboard.steps import edition
from prime_rl.errors import UserError
from prime_rl.models import folder as models
from prime_rl.models.tokenizer import encode, load_tokenizer
from prime_rl.run.folder import RunFolder

Decode = Callable[[int], str]
_LOADING = threading.Lock()  # transformers' lazy imports are not safe from two threads at once


def vocabulary(folder: RunFolder) -> tuple[Decode, str]:
    """Without a tokenizer a token shows as its id, and the second value says why."""
    try:
        model = _model_folder(folder)
        with _LOADING:
            return _decoder(model, edition(model)), ""
    except UserError as error:
        return "<{}>".format, f"Tokens are shown as ids. {error}"


def _model_folder(folder: RunFolder) -> Path:
    """Never a hub id, which would be fetched."""
    started_from = models.read_settings(folder.config.with_name("launch.json")).get("model_dir")
    for name in (folder.weights, started_from, read_settings(folder).get("model", {}).get("name")):
        if name and any((path := Path(name).expanduser().absolute()).glob("tokenizer*")):
            return path
    raise UserError("The run has no `weights/` yet, and the model that it started from is not on this machine.")


@lru_cache(4)
def _decoder(model: Path, edition: object) -> Decode:
    """`--clean` can put another model's tokenizer in the same place."""
    tokenizer = load_tokenizer(ModelConfig(name=str(model), trust_remote_code=False))
    # Many tokenizers drop the space that the first token of a text begins with, so each is decoded after another.
    lead = encode(tokenizer, "a")
    skipped = len(tokenizer.decode(lead))
    return lru_cache(None)(lambda token: tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)[skipped:])
