"""Rows from files and datasets, and their split into training and eval prompts."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Literal

from prime_rl import script
from prime_rl.configs.data import PromptSourceConfig, RowsConfig
from prime_rl.errors import UserError
from prime_rl.files.rows import SUFFIXES, Row, read_rows

SAVED_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of them


def rows_of(config: RowsConfig, column: str, *alternatives: str) -> list[Row]:
    if config.path is not None:
        if config.path.expanduser().is_dir():
            raise UserError(f"{config.path} is a folder, and `path` takes a file. Set `dataset` to it.")
        return read_rows(config.path, column, *alternatives)
    return dataset_rows(config.origin, config.dataset_split, column, *alternatives, subset=config.dataset_subset)


def dataset_rows(name: str, split: str, *columns: str, subset: str | None = None) -> list[Row]:
    """`datasets` says which of a folder's files are in the split, and `read_rows` reads them."""
    if script.is_reference(name):
        return [Row(f"`data`, row {number}", cells) for number, cells in enumerate(script.resolve(name), 1)]
    if Path(name).is_file():
        raise UserError(f"{name} is a file, and `dataset` takes a folder or a hub id. Set `path` to it.")
    import datasets  # slow to import, and most runs on a CPU never need it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call a host other than the hub
    try:
        if any((Path(name) / file).is_file() for file in SAVED_FILES):
            return _saved_rows(name, split, subset)
        if Path(name).is_dir():
            files = datasets.load_dataset_builder(name, subset).config.data_files
            if all(_is_readable(Path(file)) for part in files.values() for file in part):
                return _rows_of_split(
                    split, files, lambda part: [row for file in files[part] for row in read_rows(Path(file), *columns)]
                )
        loaded = datasets.load_dataset(name, subset, split=split)
    except UserError:
        raise
    except Exception as error:  # the hub, the file readers and the network each have errors of their own
        raise UserError(f"Can't load the dataset {name}: {error}") from error
    return _arrow_rows(loaded, name)


def interleaved(sizes: list[int], weights: list[float] | None, stopping: str, seed: int) -> list[tuple[int, int]]:
    """The part and the row of each item, in the order in which `datasets` would mix parts of these sizes."""
    import datasets

    parts = [datasets.Dataset.from_dict({"part": [part] * size, "row": range(size)}) for part, size in enumerate(sizes)]
    probabilities = weights and [weight / sum(weights) for weight in weights]
    mixed = datasets.interleave_datasets(parts, probabilities, seed, stopping_strategy=stopping).to_dict()
    return list(zip(mixed["part"], mixed["row"], strict=True))


def _is_readable(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES


def _arrow_rows(dataset: Any, name: str) -> list[Row]:
    return [Row(f"{name}, row {number}", cells, padded=True) for number, cells in enumerate(dataset, 1)]


def _saved_rows(name: str, split: str, subset: str | None) -> list[Row]:
    """The rows of a folder that `save_to_disk` wrote. A single dataset is the split `train`, and the one it was."""
    import datasets

    if subset:
        raise UserError(f"{name} was written by `save_to_disk`, so it has no subsets. Unset `dataset_subset`.")
    saved = datasets.load_from_disk(name)
    if isinstance(saved, datasets.DatasetDict):
        return _rows_of_split(split, saved, lambda part: _arrow_rows(saved[part].with_format(None), f"{name}/{part}"))
    own = str(saved.split) if saved.split and split.startswith(str(saved.split)) else "train"
    return _rows_of_split(split, [own], lambda _: _arrow_rows(saved.with_format(None), name))


def _rows_of_split(split: str, parts: Collection[str], read: Callable[[str], list[Row]]) -> list[Row]:
    """A split may also be a slice or a sum, such as `train[:10%]+test`."""
    import datasets

    instruction = datasets.ReadInstruction.from_spec("+".join(parts) if split == "all" else split)
    rows = {part.splitname: read(part.splitname) for part in instruction.to_absolute(dict.fromkeys(parts, 1000))}
    taken = instruction.to_absolute({part: len(found) for part, found in rows.items()})
    return [row for part in taken for row in rows[part.splitname][part.from_ : part.to]]


Split = Literal["train", "eval"]


def load_rows(config: PromptSourceConfig) -> list[Row]:
    if config.path is not None:
        return read_rows(config.path, config.column)
    if config.dataset is None:
        raise UserError("Set `path` or `dataset`, to say where the prompts are.")
    return dataset_rows(config.dataset, config.dataset_split, config.column)


def prompts_of_split(texts: Iterable[str], split: Split, eval_fraction: float, origin: object) -> list[str]:
    """The distinct prompts of a split, in the order of their origin."""
    distinct = dict.fromkeys(texts)
    prompts = [text for text in distinct if is_held_out(text, eval_fraction) == (split == "eval")]
    if not prompts:
        raise UserError(f"{origin} has {len(distinct)} prompts, none for {split}. Add some, or change `eval_fraction`.")
    return prompts


def is_held_out(text: str, eval_fraction: float) -> bool:
    """Decided by the text alone, so that no seed, order or origin can move an eval prompt into training."""
    return rank(text) < eval_fraction


def rank(text: str) -> float:
    """A number from 0 to 1 that looks random."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64
