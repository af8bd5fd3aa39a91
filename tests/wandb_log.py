"""Reads the `.wandb` file of an offline run: a LevelDB-style log of protobuf records."""

import json
import struct
from pathlib import Path

FILE_HEADER_BYTES = 7
BLOCK_BYTES = 32768
CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
FULL, LAST = 1, 4


def log_file(run_dir):
    """The file of the newest W&B session in a run folder. After a resume it holds every step."""
    (path,) = (Path(run_dir) / "wandb" / "latest-run").glob("*.wandb")
    return path


def records(run_dir):
    from wandb.proto.wandb_internal_pb2 import Record

    data = log_file(run_dir).read_bytes()
    found, pending, at = [], b"", FILE_HEADER_BYTES
    while at + CHUNK_HEADER.size <= len(data):
        if (room := BLOCK_BYTES - at % BLOCK_BYTES) < CHUNK_HEADER.size:
            at += room
            continue
        _, length, kind = CHUNK_HEADER.unpack_from(data, at)
        at += CHUNK_HEADER.size + length
        pending += data[at - length : at]
        if kind in (FULL, LAST):
            found.append(Record.FromString(pending))
            pending = b""
    return found


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_dir):
    """The logged rows, without W&B's own keys (`_step`, `_runtime`, `_timestamp`)."""
    rows = [values(record.history.item) for record in records(run_dir) if record.HasField("history")]
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]


def run_record(run_dir):
    """Has `run_id`, `display_name`, `run_group` and `project`; the config is `values(record.config.update)`."""
    return next(record.run for record in records(run_dir) if record.HasField("run"))
