"""Says where a config went wrong, and what was probably meant."""

import difflib
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prime_rl.configs.layers import Layer
from prime_rl.configs.tree import Key, is_table, tables, type_at

# Keys that Prime Intellect's prime-rl has, by their last part, and the feature behind each.
MISSING_FEATURES = {
    "vlm": "vision-language models",
    "prime": "the Prime platform's monitor",
    "rollout_transport": "a choice of batch transport",
    "tokenizer": "a tokenizer apart from the model's",
    "trainer.model.impl": "custom model code",
    "trainer.model.ep": "expert parallelism",
    "trainer.model.cp": "context parallelism",
    "orchestrator.model": "the name of a served model or adapter",
    "trainer.optim.type": "a choice of optimiser (it is AdamW)",
}
# Tables of earlier versions of prime-rl, and where their settings are here.
MOVED_FEATURES = {
    "orchestrator.advantage": "`orchestrator.algo`",
    "orchestrator.buffer": "a source's `curriculum.sampler`",
    "orchestrator.filters": "a source's `curriculum.gates`",
    "orchestrator.teacher": '`orchestrator.algo.teacher`, with `type = "opd"`',
    "orchestrator.teacher_model": '`orchestrator.algo.teacher`, with `type = "opd"`',
    "teacher_inference": "`orchestrator.algo.teacher.base_url`, and start that server with `inference`",
    "deployment.num_teacher_gpus": "`orchestrator.algo.teacher.base_url`, and start that server with `inference`",
}


def explain(error: ValidationError, model: type[BaseModel], layers: Sequence[Layer]) -> str:
    return "\n".join(_explain_one(details, model, layers) for details in error.errors())


def _explain_one(details: ErrorDetails, model: type[BaseModel], layers: Sequence[Layer]) -> str:
    key = [name for name in details["loc"] if name != "[key]"]
    if details["type"] == "extra_forbidden":
        problem = _unknown_key(model, key)
    elif details["type"] == "value_error":
        problem = details["msg"].removeprefix("Value error, ")
    elif details["type"] == "missing":
        problem = "this key is required"
    elif details["type"] == "model_type":
        problem = f"this must be a table, and is {details['input']!r:.60}"
    else:
        problem = f"{details['msg'].replace('Input should', 'this should', 1)}, and is {details['input']!r:.60}"
    set_key = key[:-1] if details["type"] == "missing" else key
    place = next(filter(None, (layer.place_of(set_key) for layer in reversed(layers))), None)
    return ": ".join(filter(None, (place, ".".join(map(str, key)), problem)))


def _unknown_key(model: type[BaseModel], key: Key) -> str:
    name, dotted = str(key[-1]), ".".join(map(str, key))
    if feature := MISSING_FEATURES.get(dotted) or MISSING_FEATURES.get(name):
        return f"this is a prime-rl key for {feature}, which this project does not have"
    if home := MOVED_FEATURES.get(dotted):
        return f"this is a key of earlier versions of prime-rl. Use {home}"
    parent = type_at(model, key[:-1])
    siblings = list(parent.model_fields) if is_table(parent) else []
    everywhere = [prefix + field for prefix, table, _ in tables(model) for field in table.model_fields]
    same_name = [other for other in everywhere if other.rpartition(".")[2] == name]
    nearest = (
        difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.8)
        or sorted(same_name, key=lambda other: -len(set(other.split(".")) & set(key)))
        or difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0)
    )
    return f"unknown key. The nearest valid one is `{nearest[0]}`" if nearest else "unknown key"
