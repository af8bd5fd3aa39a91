"""Whether one model can teach another."""

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import max_positions, model_folder
from prime_rl.models.tokenizer import Tokenizer, encode, load_tokenizer

# Tokenizers that share a vocabulary can still differ in how they treat case, digits, spaces and accents.
SAMPLE_TEXT = "The teacher's 12345 answers,\n\n    UPPER and lower:  naïve 数学 f(x)=x**2"


def check_teacher(name: str, student: ModelConfig, seq_len: int) -> None:
    """It scores the student's token ids, so they must mean the same to both. It may have further ids of its own.

    This reads no weights.
    """
    try:
        theirs = load_tokenizer(student.model_copy(update={"name": name}))
        positions = max_positions(model_folder(name))
    except UserError as error:
        raise UserError(str(error).replace("`model.name`", "`teacher.name`")) from error
    if difference := _difference(load_tokenizer(student), theirs):
        raise UserError(
            f"The teacher {name} has another tokenizer than the student: {difference}. "
            "Choose a teacher from the student's family."
        )
    if positions is not None and seq_len > positions:
        raise UserError(f"`seq_len` is {seq_len}, and the teacher {name} has only {positions} positions.")


def _difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    student, teacher = ({id: token for token, id in each.get_vocab().items()} for each in (ours, theirs))
    if differing := [id for id in student if student[id] != teacher.get(id)]:
        id = min(differing)
        meaning = repr(teacher[id]) if id in teacher else "unused"
        return f"id {id} is {student[id]!r} for the student, and {meaning} for the teacher"
    if encode(ours, SAMPLE_TEXT) != encode(theirs, SAMPLE_TEXT):
        return "it splits the same text into other tokens"
    return None
