"""Rows from a dataset on the hub, or from a folder that is laid out as one."""

from pathlib import Path
from typing import Any

from prime_rl.configs.data import RowsConfig
from prime_rl.errors import UserError
from prime_rl.files.reader import SUFFIXES, read_rows
from prime_rl.files.row import Row


def rows_of(config: RowsConfig, column: str, *alternatives: str) -> list[Row]:
    if config.path is not None:
        return read_rows(config.path, column, *alternatives)
    return dataset_rows(config.origin, config.dataset_split, column, *alternatives, subset=config.dataset_subset)


def dataset_rows(name: str, split: str, *columns: str, subset: str | None = None) -> list[Row]:
    """`datasets` says which of a folder's files are in the split, and `read_rows` reads them."""
    if Path(name).is_file():
        raise UserError(f"{name} is a file, and `dataset` takes a folder or a hub id. Set `path` to it.")
    import datasets  # slow to import, and most runs on a CPU never need it

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call a host other than the hub
    try:
        if Path(name).is_dir():
            files = datasets.load_dataset_builder(name, subset).config.data_files
            instruction = datasets.ReadInstruction.from_spec("+".join(files) if split == "all" else split)
            if all(_is_readable(Path(file)) for part in files.values() for file in part):
                return _local_rows(files, instruction, columns)
        loaded = datasets.load_dataset(name, subset, split=split)
    except UserError:
        raise
    except Exception as error:  # the hub, the file readers and the network each have errors of their own
        raise UserError(f"Can't load the dataset {name}: {error}") from error
    return [Row(f"{name}, row {number}", cells) for number, cells in enumerate(loaded, 1)]


def interleaved(sizes: list[int], weights: list[float] | None, stopping: str, seed: int) -> list[tuple[int, int]]:
    """The part and the row of each item, in the order in which `datasets` would mix parts of these sizes."""
    import datasets

    parts = [datasets.Dataset.from_dict({"part": [part] * size, "row": range(size)}) for part, size in enumerate(sizes)]
    probabilities = weights and [weight / sum(weights) for weight in weights]
    mixed = datasets.interleave_datasets(parts, probabilities, seed, stopping_strategy=stopping).to_dict()
    return list(zip(mixed["part"], mixed["row"], strict=True))


def _is_readable(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES


def _local_rows(files: dict[str, list[str]], instruction: Any, columns: tuple[str, ...]) -> list[Row]:
    """A split may also be a slice or a sum, such as `train[:10%]+test`."""
    named = {part.splitname for part in instruction.to_absolute(dict.fromkeys(files, 1000))}
    rows = {split: [row for file in files[split] for row in read_rows(Path(file), *columns)] for split in named}
    parts = instruction.to_absolute({split: len(found) for split, found in rows.items()})
    return [row for part in parts for row in rows[part.splitname][part.from_ : part.to]]
