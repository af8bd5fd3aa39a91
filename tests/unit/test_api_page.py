"""docs/api.md against the code. What it says of the server is tested in test_server_updates.py."""

import importlib
import inspect
import pkgutil
import re

import pytest

from prime_rl.masks import SamplingMasks
from prime_rl.transport.wire import ServerStatus
from tests.manual import API, PAGES, ROOT, python_blocks, spans, table_rows

MODULES = re.findall(r"^### `(prime_rl[\w.]*)`$", API, re.MULTILINE)
LISTED = [f"{module}.{span}" for module in MODULES for row in table_rows(API, f"`{module}`") for span in spans(row[0])]
NAMES = {entry.partition("(")[0] for entry in LISTED}


@pytest.mark.parametrize("entry", LISTED, ids=lambda entry: entry.partition("(")[0])
def test_each_name_exists_and_each_function_has_that_signature(entry):
    name, bracket, rest = entry.partition("(")
    value = pkgutil.resolve_name(name)
    assert bool(bracket) == inspect.isroutine(value)
    if bracket:
        parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        assert bracket + rest == str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


@pytest.mark.parametrize("module", [module for module in MODULES if module != "prime_rl"])
def test_all_that_a_package_exports_is_listed(module):
    assert {f"{module}.{name}" for name in importlib.import_module(module).__all__} <= NAMES


def test_the_docs_and_examples_import_only_what_is_listed():
    texts = [file.read_text() for file in [*PAGES, *(ROOT / "examples").glob("*.py")]]
    imports = re.findall(r"^from (prime_rl\S*) import ([\w, ]+)", "\n".join(texts), re.MULTILINE)
    used = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    assert used and used <= NAMES


def test_the_replay_head_works_as_shown():
    names = {}
    exec(*python_blocks(API, "Using only the head"), names)
    assert names["logprobs"].exp().tolist() == pytest.approx([0.625, 1])
    assert names["distributions"].exp().tolist() == pytest.approx([0.625, 0.375, 1])
    assert names["weight"].grad[:, 0].tolist() == pytest.approx([0.375, -0.375, 0, 0])


def test_packed_masks_have_the_bytes_shown():
    shown = " ".join(span for row in table_rows(API, "Packed masks") for span in spans(row[2]))
    assert SamplingMasks.from_lists([[0, 1], [2, 300]], 1000).to_bytes() == bytes.fromhex(shown)


@pytest.mark.parametrize(("vocab_size", "most"), [(1001, 512), (49_153, 1536)])
def test_a_row_becomes_a_bitset_at_the_size_and_in_the_order_stated(vocab_size, most):
    bitset_bytes = -(-vocab_size // 8)
    assert most == max(512, bitset_bytes // 4)
    listed, wide = (SamplingMasks.from_lists([range(1, size + 1)], vocab_size).to_bytes() for size in (most, most + 1))
    assert [int.from_bytes(data[12:16], "little") for data in (listed, wide)] == [most, 0]
    assert int.from_bytes(wide[-4 - bitset_bytes : -4], "little") == sum(1 << i for i in range(1, most + 2))


def test_the_status_has_the_fields_named():
    (row,) = [row for row in table_rows(API, "Routes") if "/prime/status" in row[0]]
    assert spans(row[1]) == list(ServerStatus.__struct_fields__)
