"""Whether one model can teach another."""

from collections.abc import Set

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.folder import max_positions, model_folder
from prime_rl.models.tokenizer import Tokenizer, encode, load_tokenizer, named_end_tokens

# Tokenizers that share a vocabulary can still differ in how they treat case, digits, spaces and accents.
SAMPLE_TEXT = "The teacher's 12345 answers,\n\n    UPPER and lower:  naïve 数学 f(x)=x**2"


def check_teacher(name: str, student: ModelConfig, seq_len: int) -> list[int]:
    """It scores the student's token ids, so they must mean the same to both. It may have further ids of its own.

    Returns the end tokens that the KL must count as one. This reads no weights.
    """
    try:
        theirs = load_tokenizer(student.model_copy(update={"name": name}))
        positions = max_positions(model_folder(name))
    except UserError as error:
        raise UserError(str(error).replace("`model.name`", "`teacher.name`")) from error
    if difference := _difference(ours := load_tokenizer(student), theirs):
        raise UserError(
            f"The teacher {name} has another tokenizer than the student: {difference}. "
            "Choose a teacher from the student's family."
        )
    if positions is not None and seq_len > positions:
        raise UserError(f"`seq_len` is {seq_len}, and the teacher {name} has only {positions} positions.")
    ends = _end_tokens(theirs)
    if lacking := sorted(end for end in ends if end >= len(ours)):
        raise UserError(
            f"The teacher {name} ends replies with {theirs.convert_ids_to_tokens(lacking[0])!r}, which the student's "
            f"tokenizer lacks: it ends them with {ours.eos_token!r}. The student would learn never to stop. "
            "Choose a teacher whose end tokens the student has."
        )
    return ends_to_merge(ours, theirs.eos_token_id, ends)


def ends_to_merge(student: Tokenizer, teacher_eos: int | None, teacher_ends: Set[int]) -> list[int]:
    """All the end tokens of both models, or none if they agree on how a reply ends.

    A base model doesn't agree even with its own chat template, if that closes a turn with a token that it doesn't name.
    """
    ends = _end_tokens(student)
    agree = student.eos_token_id == teacher_eos and set(named_end_tokens(student)) == ends == teacher_ends
    return [] if agree or len(ends | teacher_ends) < 2 else sorted(ends | teacher_ends)


def _end_tokens(tokenizer: Tokenizer) -> set[int]:
    return set(
        Chat(tokenizer, RendererConfig()).stop_token_ids if tokenizer.chat_template else named_end_tokens(tokenizer)
    )


def _difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    student, teacher = ({id: token for token, id in each.get_vocab().items()} for each in (ours, theirs))
    if differing := [id for id in student if student[id] != teacher.get(id)]:
        id = min(differing)
        meaning = repr(teacher[id]) if id in teacher else "unused"
        return f"id {id} is {student[id]!r} for the student, and {meaning} for the teacher"
    if encode(ours, SAMPLE_TEXT) != encode(theirs, SAMPLE_TEXT):
        return "it splits the same text into other tokens"
    return None
