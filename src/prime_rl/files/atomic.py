"""Files and folders that appear whole or not at all, and looking for them from another host."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from prime_rl.errors import UserError

PARTIAL_SUFFIX = ".partial"
PRIVATE_MODE = 0o600


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists. A folder loses its name first, so nobody finds half of it."""
    if path.is_dir() and not path.is_symlink():
        if not path.name.endswith(PARTIAL_SUFFIX):
            remove(partial_path(path))
            path = path.rename(partial_path(path))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def set_aside(paths: Sequence[Path]) -> Path | None:
    """Move those of these siblings that exist into a new folder beside them, and return it."""
    if not (present := [path for path in paths if path.exists()]):
        return None
    name = f"set_aside_{time.strftime('%Y%m%d_%H%M%S')}"
    places = (present[0].with_name(f"{name}_{number}" if number > 1 else name) for number in count(1))
    aside = next(place for place in places if not place.exists())
    aside.mkdir()
    for path in present:
        path.rename(aside / path.name)
    return aside


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def publishing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at, then rename it to `path`.

    `durable` also waits for the disk, for what has to outlive a power cut.
    """
    scratch = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)
        yield scratch
        if durable:
            for written in (*scratch.rglob("*"), scratch):
                flush(written)
        replaced = partial_path(scratch)
        if path.is_dir():
            remove(replaced)
            path.rename(replaced)
        scratch.replace(path)
        remove(replaced)
        if durable:
            flush(path.parent)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}") from error
    finally:
        if os.path.lexists(scratch):
            remove(scratch)


def link_folder(source: Path, destination: Path) -> None:
    """Publish a copy of a folder whose files never change, by hard links where there can be any."""
    with publishing(destination, durable=True) as scratch:
        shutil.copytree(source, scratch, copy_function=_link_or_copy)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # they are on two file systems, or on one without hard links
        shutil.copy(source, destination)


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write a file that appears whole. Only its owner can read a `private` one, from the moment that it is made."""
    with publishing(path) as scratch:
        if private:
            scratch.touch(PRIVATE_MODE)
        scratch.write_bytes(content)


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


def file_version(path: Path) -> tuple[int, ...] | None:
    """Give a key that changes when the file does, as when a resume repeats a step. None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def exists_now(path: Path) -> bool:
    """`path.exists()`, for polling.

    An NFS client remembers that a name was missing until it next asks the server about the folder, which by default
    may be a minute later. Opening the folder makes it ask.
    """
    for folder in path.parents:  # a folder that was missing is remembered in the same way
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except OSError:
            continue
        break
    return path.exists()
