import asyncio
import os
from pathlib import Path

import pytest
import torch

from prime_rl.files.atomic import exists_now
from prime_rl.launcher.supervisor import Process, Remote
from prime_rl.orchestrator.loop import published_weights
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report, write_report
from prime_rl.trainer.loop import StopRequest
from prime_rl.trainer.ranks import Ranks
from tests.trainer_cases import make_run


@pytest.fixture(autouse=True)
def nfs(monkeypatch):
    """As an NFS client, remember whether each name was in its folder until that folder is opened."""
    known, opening = {}, os.open

    def exists(path):
        return all(known.setdefault(each, os.path.exists(each)) for each in (*reversed(path.parents), path))

    def open_and_forget(path, flags, *rest, **options):
        if flags & os.O_DIRECTORY and not exists(Path(path)):
            raise FileNotFoundError(path)
        for entry in [entry for entry in known if entry.parent == Path(path)]:
            del known[entry]
        return opening(path, flags, *rest, **options)

    monkeypatch.setattr(Path, "exists", exists)
    monkeypatch.setattr(os, "open", open_and_forget)


def test_a_file_is_seen_as_soon_as_it_and_its_folders_come_or_go(tmp_path):
    path = tmp_path / "a/b/c"
    assert not exists_now(path)
    path.parent.mkdir(parents=True)
    path.touch()
    assert not path.exists() and exists_now(path)
    path.unlink()
    assert path.exists() and not exists_now(path)


def test_the_processes_of_a_run_see_each_others_files_at_once(tmp_path):
    folder = RunFolder(tmp_path)
    remote, stop = Remote(Process("trainer", []), folder), StopRequest(Ranks(torch.device("cpu")), folder.stop_request)

    def seen():
        return [bool(read_report(folder, 1, "eval")), bool(stop.signal), remote.running, remote.exit_code == 0]

    assert seen() == [False] * 4 and not folder.broadcast(1).exists()
    write_report(folder, 1, "eval", {})
    folder.logs.mkdir()
    folder.broadcast(1).mkdir(parents=True)
    for path in (folder.stop_request, folder.joined("trainer"), folder.done("trainer")):
        path.touch()
    asyncio.run(published_weights(make_run(tmp_path, "model", wait_timeout_s=0), 1))
    assert seen() == [True] * 4
