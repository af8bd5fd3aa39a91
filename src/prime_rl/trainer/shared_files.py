"""What the ranks do to files together. All of them must call each function, and an error on one stops all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.atomic import partial_path, publishing
from prime_rl.files.crc import file_checksum, followed_by
from prime_rl.files.polling import exists_now
from prime_rl.trainer.ranks import Ranks


@contextmanager
def writing_together(destination: Path, ranks: Ranks) -> Iterator[None]:
    """`Ranks.together`, for a body that writes to what will be `destination`."""
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise UserError(f"Can't write {destination}: {error.strerror or error}") from error


@contextmanager
def publishing_together(destination: Path, ranks: Ranks, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch folder for all ranks to write in, which then becomes `destination`."""
    with ExitStack() as publication:
        with writing_together(destination, ranks):
            if ranks.first:
                publication.enter_context(publishing(destination, durable=durable)).mkdir()
        with ranks.together():
            if not exists_now(scratch := partial_path(destination)):  # a host may remember an earlier one of that name
                raise UserError(
                    f"Can't write {destination}: trainer rank {ranks.rank} does not see the folder that rank 0 made "
                    "for it. All ranks write there, so it must be on a file system that their hosts share."
                )
        yield scratch
        ranks.max(0)  # until the last has finished writing
        with ranks.together():
            publication.close()


def tensor_file_checksums(folder: Path, ranks: Ranks) -> dict[str, int]:
    """The CRC-32 of each safetensors file, by its name. Each rank reads an equal stretch of all their bytes."""
    with ranks.together(), _reading(folder):
        paths = sorted(folder.glob("*.safetensors")) if ranks.first else []
        sizes = {path.name: path.stat().st_size for path in paths}
    sizes = ranks.gather(sizes)[0]
    start, end = (sum(sizes.values()) * rank // ranks.world_size for rank in (ranks.rank, ranks.rank + 1))
    own = {}
    with ranks.together(), _reading(folder):
        for name, size in sizes.items():
            if (first := max(start, 0)) < (last := min(end, size)):
                own[name] = followed_by(file_checksum(folder / name, first, last), size - last)
            start, end = start - size, end - size
    checksums = dict.fromkeys(sizes, 0)
    for terms in ranks.gather(own):
        for name, term in terms.items():
            checksums[name] ^= term
    return checksums


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't read {error.filename or folder}: {error.strerror}") from error
