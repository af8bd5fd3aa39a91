"""Whether a teacher's server holds a model that can read the student's rollouts."""

import asyncio
import itertools

import msgspec

from prime_rl.errors import UserError
from prime_rl.models.teacher import ends_to_merge
from prime_rl.models.tokenizer import Tokenizer, named_end_tokens
from prime_rl.orchestrator.servers.generation import GENERATE_ROUTE
from prime_rl.orchestrator.servers.teacher_connection import TeacherConnection, TeacherRefusal

IDS_PER_DETOKENIZE = 4096


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Text(msgspec.Struct):
    prompt: str


class _Ending(msgspec.Struct):
    finish_reason: str
    stop_reason: int | str | None = None  # None at the tokenizer's own `eos_token`


class _Endings(msgspec.Struct):
    choices: tuple[_Ending]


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
        except TeacherRefusal as error:
            raise UserError(f"Can't compare the teacher's tokenizer with the student's. {error}") from error
        # Classes that load one tokenizer differ in the spaces that they put between tokens, or tidy away.
        ours, theirs = str(tokenizer.decode(ids)).replace(" ", ""), text.replace(" ", "")
        if ours != theirs:
            same = next(at for at in itertools.count() if ours[at : at + 1] != theirs[at : at + 1])
            raise teacher.error(
                f"has another tokenizer than the student. Among the ids {ids[0]} to {ids[-1]}, it reads "
                f"{theirs[same:][:24]!r} where the student reads {ours[same:][:24]!r}"
            )


async def check_end_tokens(teacher: TeacherConnection, name: str | None, tokenizer: Tokenizer) -> list[int]:
    """Returns those that the KL counts as one. No route names the teacher's, so make it write each special token."""

    async def ending(token: int) -> _Ending:
        sampling = {"allowed_token_ids": [token], "max_tokens": 1, "temperature": 1, "top_k": 1, "detokenize": False}
        body = {"model": name, "token_ids": [0], "sampling_params": sampling}
        return (await teacher.call(GENERATE_ROUTE, body, _Endings)).choices[0]

    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    tokens = sorted(special.union(named_end_tokens(tokenizer)))
    endings = zip(tokens, await asyncio.gather(*map(ending, tokens)), strict=True)
    ends = {token: each.stop_reason for token, each in endings if each.finish_reason == "stop"}
    if (eos := next((token for token, reason in ends.items() if reason is None), None)) is None:
        raise teacher.error(
            f"has an `eos_token` that is none of the student's special tokens, such as {tokenizer.eos_token!r}. "
            "The student would learn never to stop. Choose a teacher whose end tokens the student has"
        )
    return ends_to_merge(tokenizer, eos, set(ends))
