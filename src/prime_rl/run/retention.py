"""Keeping `transcripts/` within its limit."""

from contextlib import suppress

from prime_rl.files.atomic import remove, write_atomically
from prime_rl.run.folder import RunFolder, stored_transcripts


class TranscriptFiles:
    """Looks at the folder once, as it starts, so that no step waits for a listing of thousands of files."""

    def __init__(self, folder: RunFolder, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._sizes: dict[tuple[int, bool], int] = {}
        for step, is_eval in stored_transcripts(folder):
            with suppress(FileNotFoundError):
                self._sizes[step, is_eval] = folder.transcript(step, is_eval=is_eval).stat().st_size
        self._total = sum(self._sizes.values())

    def add(self, step: int, content: bytes, *, is_eval: bool) -> None:
        """Delete the oldest steps' files until this one fits. It is written whole, even if it alone is too large.

        Evals go only when no step is left, and that of the starting model last of all.
        """
        self._total += len(content) - self._sizes.pop((step, is_eval), 0)
        while self._total > self._max_bytes and self._sizes:
            oldest, was_eval = min(self._sizes, key=lambda file: (file[1], file[0] == 0, file[0]))
            remove(self._folder.transcript(oldest, is_eval=was_eval))
            self._total -= self._sizes.pop((oldest, was_eval))
        write_atomically(self._folder.transcript(step, is_eval=is_eval), content)
        self._sizes[step, is_eval] = len(content)
