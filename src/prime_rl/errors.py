"""The error that commands print as a message, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where there is one, the fix."""
