import socket
import zlib

import numpy as np
import pytest

from prime_rl.configs.shared import CheckpointConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import partial_path, publishing
from prime_rl.files.crc import file_checksum, followed_by
from prime_rl.files.records import Record, read_record
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout, read_batch, write_batch
from prime_rl.run.checkpoints import prune_checkpoints
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.run import wait_until
from prime_rl.transport.wire import LOOPBACK, hold_port

ROWS = [[3, 7], list(range(0, 4000, 2))]


def rollout(masks):
    tokens, sampled = np.array([1, 7, 2, 8], np.int32), np.array([False, True, False, True])
    return Rollout(tokens, sampled, np.array([-0.5, -2], np.float32), masks, 0.7, -0.25, 0.5, 2, 9, "é")


def test_a_batch_comes_back_as_it_was_written(tmp_path):
    write_batch(tmp_path / "b", Batch(4, [rollout(SamplingMasks.from_lists(ROWS, 4000)), rollout(None)], {"a": 3}))
    batch = read_batch(str(tmp_path / "b"))
    first, second = batch.rollouts
    assert (batch.step, batch.data_position, batch.staleness(first)) == (4, {"a": 3}, 1)
    assert (first.masks.to_lists(), second.masks) == (ROWS, None)
    assert (first.token_ids[first.sampled].tolist(), first.logprobs.tolist()) == ([7, 8], [-0.5, -2])
    assert (first.temperature, first.advantage, first.reward, first.group, first.source) == (0.7, -0.25, 0.5, 9, "é")


def test_any_damage_to_a_batch_is_an_error_that_names_it(tmp_path):
    path = tmp_path / "step_1.batch"
    write_batch(path, Batch(1, [rollout(None)]))
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.unlink()  # overwriting would wait for the disk
            path.write_bytes(damaged)
            with pytest.raises(UserError, match=r"step_1\.batch"):
                read_batch(path)


def test_a_rollout_needs_one_mask_for_each_sampled_token():
    with pytest.raises(ValueError, match="1 masks for 2 sampled tokens"):
        rollout(SamplingMasks.from_lists([[7]], 10))


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(UserError, match="No space left"), publishing(path) as scratch:
        scratch.symlink_to("/dev/full")
        scratch.write_bytes(b"new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_pruning_keeps_the_last_and_the_multiples_and_ignores_partial_ones(tmp_path):
    folder = RunFolder(tmp_path)
    for path in [*map(folder.checkpoint, range(1, 12)), partial_path(folder.checkpoint(12))]:
        path.mkdir(parents=True)
    prune_checkpoints(folder, CheckpointConfig(keep_last=2, keep_interval=4))
    assert steps_in(folder.checkpoints) == [4, 8, 10, 11]


def test_a_files_checksum_follows_from_those_of_its_stretches(tmp_path):
    random = np.random.default_rng(0)
    for size in (0, 1, 77, 5_000_000):
        (path := tmp_path / "file").write_bytes(content := random.bytes(size))
        a, b = sorted(random.integers(size + 1, size=2).tolist())
        terms = [followed_by(file_checksum(path, start, end), size - end) for start, end in ((0, a), (a, b), (b, size))]
        assert terms[0] ^ terms[1] ^ terms[2] == file_checksum(path) == zlib.crc32(content)


def test_a_record_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "r.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer"):
        read_record(tmp_path / "r.json", Record)


def test_a_wait_ends_by_saying_who_waited_for_what(tmp_path):
    with pytest.raises(UserError, match=r"The trainer waited 0\.01 s for batch 3"):
        wait_until(lambda: False, RunFolder(tmp_path), "trainer", "batch 3", 0.01)


def test_no_other_program_gets_a_port_that_is_held_for_a_server():
    with hold_port(LOOPBACK) as holder:
        address = holder.getsockname()
        with pytest.raises(OSError, match="already in use"):
            socket.create_server(address)
        with pytest.raises(ConnectionRefusedError):  # so a client knows that the server is not up
            socket.create_connection(address)
        for _ in range(2):  # it may be restarted
            with socket.create_server(address, reuse_port=True) as server, socket.create_connection(address):
                server.accept()[0].close()
