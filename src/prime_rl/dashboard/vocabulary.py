"""The text of token ids, from a tokenizer that is already on this machine."""

import os
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from prime_rl.compare.runs import StoredRun
from prime_rl.configs.shared import ModelConfig
from prime_rl.dashboard.steps import file_version
from prime_rl.errors import UserError
from prime_rl.models import folder as models
from prime_rl.models.token_texts import TokenTexts
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.run.folder import RunFolder

Decode = Callable[[int], str]
_LOADING = threading.Lock()  # transformers' lazy imports are not safe from two threads at once


def vocabulary(folder: RunFolder) -> tuple[Decode, str]:
    """Give a decoder of token ids. Without a tokenizer a token shows as its id, and the second value says why."""
    try:
        model = _model_folder(folder)
        with _LOADING:
            return _texts(model, file_version(model)).__getitem__, ""
    except (UserError, OSError) as error:
        return "<{}>".format, f"Tokens are shown as ids. {error}"


def _model_folder(folder: RunFolder) -> Path:
    """Find a folder with the run's tokenizer, and never a hub id, which would be fetched."""
    started_from = os.access(folder.launch, os.R_OK) and models.read_settings(folder.launch).get("model_dir")
    for name in (folder.weights, started_from, StoredRun(folder).summary.model):
        if name and any((path := Path(name).expanduser().absolute()).glob("tokenizer*")):
            return path
    raise UserError("The run has no `weights/` yet, and the model that it started from is not on this machine.")


@lru_cache(4)
def _texts(model: Path, file_version: object) -> TokenTexts:
    """Load a tokenizer. `--clean` can put another model's tokenizer in the same place."""
    return TokenTexts(load_tokenizer(ModelConfig(name=str(model), trust_remote_code=False)))
