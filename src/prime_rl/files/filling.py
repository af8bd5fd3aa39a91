"""Writing into a folder that the user has named, where nothing of theirs may be replaced."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from prime_rl.errors import UserError
from prime_rl.files.atomic import PARTIAL_SUFFIX, flush, remove


@contextmanager
def filling(directory: Path, last: str) -> Iterator[Path]:
    """Yield a scratch folder whose entries then move into `directory`, which must be new or empty.

    The folder itself stays, since it may be a mount point or a shell's. So the file `last` says that it is whole.
    """
    try:
        _require_empty(directory)
        is_new = not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        scratch = Path(mkdtemp(PARTIAL_SUFFIX, ".", directory))
        try:
            yield scratch
            for written in scratch.rglob("*"):
                flush(written)
            _require_empty(directory)
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == last):
                entry.rename(directory / entry.name)
            flush(directory)
        finally:
            remove(scratch)
            if is_new:
                with suppress(OSError):  # it goes only if it is empty
                    directory.rmdir()
    except OSError as error:
        raise UserError(f"Can't write {directory}: {error.strerror or error}") from error


def _require_empty(directory: Path) -> None:
    if directory.is_file():
        raise UserError(f"{directory} is a file. Name a new or empty folder.")
    names = sorted(entry.name for entry in directory.glob("*"))
    if theirs := [name for name in names if not (name.startswith(".") and name.endswith(PARTIAL_SUFFIX))]:
        raise UserError(f"{directory} already holds {theirs[0]}, so it stays as it is. Name a new or empty folder.")
