import struct
import tracemalloc
import zlib
from itertools import pairwise

import numpy as np
import pytest

from prime_rl.masks import SamplingMasks
from prime_rl.masks.encoding import Sections

WIDTHS = [0, 1, 2, 511, 512, 513, 1536, 1537, 4748, 4749]


def random_rows(rng, vocab_size):
    widths = [width for width in WIDTHS if width < vocab_size] + [vocab_size - 1, vocab_size]
    return [np.sort(rng.choice(vocab_size, width, replace=False)).tolist() for width in rng.permutation(widths)]


def sealed(vocab_size, rows, total, payload, version=1):
    body = struct.pack("<3sBIII", b"PRM", version, vocab_size, rows, total) + bytes(payload)
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("vocab_size", [1, 100, 513, 1001, 49_152, 151_936])
def test_masks_behave_as_lists_of_ids(vocab_size):
    rng = np.random.default_rng(vocab_size)
    rows = random_rows(rng, vocab_size)
    masks = SamplingMasks.from_lists([rng.permutation(row).tolist() for row in rows], vocab_size)

    assert masks.to_lists() == rows
    assert [masks.row(i).tolist() for i in range(-len(rows), 0)] == rows
    assert [np.flatnonzero(np.unpackbits(row, bitorder="little")).tolist() for row in masks.to_bitsets()] == rows
    assert SamplingMasks.from_ids(*masks.to_ids(), vocab_size) == masks
    assert SamplingMasks.from_base64(masks.to_base64()) == masks
    for part in [slice(1, None), slice(-3, -1), slice(2, 1), slice(None, None, -2), slice(99, None)]:
        assert SamplingMasks.from_bytes(masks[part].to_bytes()).to_lists() == rows[part]
    for cut in range(len(rows) + 1):
        assert SamplingMasks.concat([masks[:cut], masks[cut:]]) == masks
        assert b"".join(SamplingMasks.pieces([masks[:cut], masks[cut:]])) == masks.to_bytes()
    picked = rng.integers(len(rows), size=6)
    assert masks.take(picked).to_lists() == [rows[i] for i in picked]
    assert masks.take(masks.counts == 1).to_lists() == [row for row in rows if len(row) == 1]
    assert len(masks.take([])) == 0
    for tokens in [rng.integers(vocab_size, size=len(rows)), [row[-1] if row else 0 for row in rows]]:
        assert masks.contains(tokens).tolist() == [token in row for token, row in zip(tokens, rows, strict=True)]
    for outside in [-1, vocab_size, 1 << 32]:
        assert not masks.contains([outside] * len(rows)).any()


@pytest.mark.parametrize("vocab_size", [1, 100, 1001, 151_936, 1 << 22])
def test_lazy_masks_are_counted_joined_and_stored_without_being_decoded(vocab_size, monkeypatch):
    rng = np.random.default_rng(vocab_size)
    masks = SamplingMasks.from_lists([*random_rows(rng, min(vocab_size, 20_000)), [vocab_size - 1]], vocab_size)
    cuts = [0, *np.sort(rng.integers(len(masks), size=4)), len(masks)]
    with monkeypatch.context() as patch:
        patch.setattr(Sections, "decode", None)
        parts = [SamplingMasks.from_bytes(masks[start:end].to_bytes(), lazy=True) for start, end in pairwise(cuts)]
        lazy = SamplingMasks.concat(parts)
        assert (lazy.to_bytes(), lazy.nbytes, len(lazy)) == (masks.to_bytes(), masks.nbytes, len(masks))
        np.testing.assert_array_equal(lazy.counts, masks.counts, strict=True)
    assert lazy == masks == SamplingMasks.concat([parts[0], masks[cuts[1] :]])
    assert lazy.widened(extra := np.zeros((len(masks), 1), int))[0] == masks.widened(extra)[0]


def test_lazy_masks_refuse_damage_at_once_and_a_false_id_when_it_is_read():
    with pytest.raises(ValueError, match="checksum"):
        SamplingMasks.from_bytes(sealed(10, 1, 1, [1, 5])[:-1], lazy=True)
    with pytest.raises(ValueError, match="do not match"):
        SamplingMasks.from_bytes(sealed(10, 1, 2, [1, 0, 0]), lazy=True)
    with pytest.raises(ValueError, match="vocab_size"):
        SamplingMasks.concat(SamplingMasks.from_bytes(sealed(size, 1, 1, [1, 5]), lazy=True) for size in (10, 11))
    masks = SamplingMasks.from_bytes(sealed(10, 1, 2, [2, 5, 4]), lazy=True)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        masks.to_ids()


def test_masks_differ_by_ids_row_ends_and_vocabulary():
    masks = SamplingMasks.from_lists([[1, 2], [3]], 10)
    assert masks != SamplingMasks.from_lists([[1, 2], [4]], 10)
    assert masks != SamplingMasks.from_lists([[1], [2, 3]], 10)
    assert masks != SamplingMasks.from_lists([[1, 2], [3]], 11)
    assert SamplingMasks.from_lists([range(600)], 601) != SamplingMasks.from_lists([range(1, 601)], 601)


@pytest.mark.parametrize(
    ("vocab_size", "width", "row_bytes"),
    [(1000, 512, 2048), (1000, 513, 125), (151_936, 513, 2052), (151_936, 4749, 18_992), (151_936, 151_936, 18_992)],
)
def test_a_wide_row_takes_the_smaller_of_ids_and_bitset(vocab_size, width, row_bytes):
    masks = SamplingMasks.from_ids(np.arange(width), [width], vocab_size)
    assert masks.nbytes == 4 + row_bytes
    assert len(masks.to_bytes()) <= 24 + row_bytes


def test_masks_do_not_share_memory_with_their_input():
    ids, counts = np.array([1, 2], np.int32), np.array([2], np.int32)
    masks = SamplingMasks.from_ids(ids, counts, 5)
    ids[:], counts[:] = 0, 0
    assert masks.to_lists() == [[1, 2]]


@pytest.mark.parametrize(
    ("ids", "counts", "vocab_size", "message"),
    [
        ([10], [1], 10, "between 0 and 9, got 10"),
        ([-1], [1], 10, "got -1"),
        ([1 << 32], [1], 10, "got 4294967296"),
        ([1.5], [1], 10, "integer"),
        ([1, 4, 2, 4], [1, 3], 10, "mask 1 holds id 4 twice"),
        ([1, 2], [3], 10, "add up to 3"),
        ([1], [2, -1], 10, "mask size"),
        ([], [], 0, "vocab_size"),
    ],
)
def test_bad_rows_are_refused(ids, counts, vocab_size, message):
    with pytest.raises(ValueError, match=message):
        SamplingMasks.from_ids(ids, counts, vocab_size)


def test_masks_of_different_vocabularies_do_not_join():
    with pytest.raises(ValueError, match="vocab_size"):
        SamplingMasks.concat([SamplingMasks.from_lists([[1]], 5), SamplingMasks.from_lists([[1]], 6)])


def test_version_1_bytes_stay_as_they_are():
    masks = SamplingMasks.from_lists([[3, 7, 300], [], range(1, 514), [5]], vocab_size=516)
    golden = bytes.fromhex(
        "50524d01 04020000 04000000 04000000"  # magic and version, vocab_size, rows, ids
        "03008101 0303a405 0402"  # first bytes of the sizes and of the gaps, then second bytes
        "fe" + "ff" * 63 + "03"  # the bitset
        "2466e9fe"  # CRC-32
    )
    assert masks.to_bytes() == golden
    assert SamplingMasks.from_bytes(golden) == masks


def test_every_truncation_and_flipped_bit_is_refused():
    data = SamplingMasks.from_lists([[3, 700], range(600), [5]], 1000).to_bytes()
    flips = [data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8)]
    for damaged in [*flips, *(data[:size] for size in range(len(data))), data + b"\0"]:
        with pytest.raises(ValueError, match="masks"):
            SamplingMasks.from_bytes(damaged)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (sealed(10, 0, 0, [], version=2), "version 2"),
        (sealed(1 << 31, 0, 0, []), "vocab_size"),
        (sealed(10, 1 << 28, 0, [0]), "past its end"),
        (sealed(10, 1, 1 << 28, [1, 1]), "past its end"),
        (sealed(10, 1, 0, [0x80] * 5 + [0]), "past its end"),
        (sealed(10, 1 << 31, 1 << 31, []), "over the limit"),
        (sealed(10, 1, 2, [1, 0, 0]), "do not match"),
        (sealed(1 << 24, 1, 0, [0x80, 0x80, 0x80, 4]), "do not match"),
        (sealed(10, 1, 2, [2, 5, 4]), "outside the vocabulary"),
        (sealed(514, 1, 0, [0x81, 4, *[0xFF] * 64, 3]), "bitset"),
        (sealed(514, 1, 0, [0x81, 4, *[0xFF] * 64, 4]), "bitset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_claims_under_a_good_checksum_are_refused_without_a_large_allocation(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            SamplingMasks.from_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_random_payloads_give_valid_masks_or_a_value_error():
    rng = np.random.default_rng(0)
    decoded = 0
    for _ in range(5000):
        rows, total = rng.integers(3, size=2)
        payload = rng.choice([0, 1, 2, 127, 128, 255], rows + total + rng.integers(2)).tolist()
        try:
            masks = SamplingMasks.from_bytes(sealed(200, rows, total, payload))
        except ValueError:
            continue
        decoded += 1
        assert SamplingMasks.from_lists(masks.to_lists(), 200) == masks
    assert decoded > 100


def test_the_decoded_size_is_limited():
    masks = SamplingMasks.from_lists([[1, 2], range(1000)], 1000)
    assert SamplingMasks.from_base64(masks.to_base64(), max_bytes=masks.nbytes) == masks
    with pytest.raises(ValueError, match="over the limit"):
        SamplingMasks.from_base64(masks.to_base64(), max_bytes=masks.nbytes - 1)


@pytest.mark.parametrize("text", ["", "not base64!", "é", "UFJN"])
def test_bad_base64_is_refused(text):
    with pytest.raises(ValueError, match="masks"):
        SamplingMasks.from_base64(text)


@pytest.mark.parametrize("k", [0, 1, 5])
def test_widened_masks_are_unions_and_say_where_each_id_came_from(k):
    rng = np.random.default_rng(k)
    rows = random_rows(rng, 2000)
    extra = rng.integers(0, 2000, (len(rows), k))
    union, origins = SamplingMasks.from_lists(rows, 2000).widened(extra)
    expected = [sorted({*row, *more}) for row, more in zip(rows, extra.tolist(), strict=True)]
    assert union == SamplingMasks.from_lists(expected, 2000)
    sources = [(at, token, table is rows) for table in (rows, extra) for at, row in enumerate(table) for token in row]
    owns = [set(row) for row in rows]
    assert [sources[at] for at in origins] == [(at, i, i in owns[at]) for at, row in enumerate(expected) for i in row]
    with pytest.raises(ValueError, match="between 0 and 1999"):
        union.widened(np.full((len(rows), 1), 2000))
