"""The error that commands print as a message, with no traceback, and how long the text of an error may be."""

MAX_ERROR_CHARS = 2_000  # of one exception's text, or the reason for a dropped rollout
MAX_LOGGED_CHARS = 20_000  # of a whole message or log record, with its traceback


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where there is one, the fix."""


def shortened(text: str, max_chars: int = MAX_ERROR_CHARS) -> str:
    """The start and the end of a text that is too long, with a mark between them."""
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} [...] {text[-(max_chars // 2) :]}"
