"""Whether a teacher's server holds a model that can read the student's rollouts."""

import itertools

import msgspec

from prime_rl.errors import UserError
from prime_rl.models.tokenizer import Tokenizer
from prime_rl.orchestrator.servers.teacher_connection import Refused, TeacherConnection

IDS_PER_DETOKENIZE = 4096


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Text(msgspec.Struct):
    prompt: str


async def check_model(teacher: TeacherConnection, name: str | None, seq_len: int) -> None:
    served = (await teacher.call("/v1/models", None, _Models)).data
    model = next((model for model in served if name in (None, model.id)), None)
    if model is None:
        raise teacher.error(f"serves {[model.id for model in served]}, and teacher.name is {name!r}")
    if model.max_model_len is not None and model.max_model_len <= seq_len:
        raise teacher.error(
            f"has a max_model_len of {model.max_model_len}. To score a rollout of `seq_len` tokens it needs "
            f"{seq_len + 1}: raise the one, or lower the other"
        )


async def check_tokenizer(teacher: TeacherConnection, name: str | None, tokenizer: Tokenizer) -> None:
    """Each of the student's ids must be the same text to the teacher, which may have further ids of its own."""
    for start in range(0, len(tokenizer), IDS_PER_DETOKENIZE):
        ids = list(range(start, min(start + IDS_PER_DETOKENIZE, len(tokenizer))))
        try:
            text = (await teacher.call("/detokenize", {"model": name, "tokens": ids}, _Text)).prompt
        except Refused as error:
            raise UserError(f"Can't compare the teacher's tokenizer with the student's. {error}") from error
        # Classes that load one tokenizer differ in the spaces that they put between tokens, or tidy away.
        ours, theirs = str(tokenizer.decode(ids)).replace(" ", ""), text.replace(" ", "")
        if ours != theirs:
            same = next(at for at in itertools.count() if ours[at : at + 1] != theirs[at : at + 1])
            raise teacher.error(
                f"has another tokenizer than the student. Among the ids {ids[0]} to {ids[-1]}, it reads "
                f"{theirs[same:][:24]!r} where the student reads {ours[same:][:24]!r}"
            )
