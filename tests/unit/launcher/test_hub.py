"""Fetching a model, from a hub on loopback that can move its main branch and refuse."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.launcher.saved_run import with_stored_revisions
from prime_rl.models import local
from prime_rl.models.folder import revision_of
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import LaunchInfo

OLD, NEW = "a" * 40, "b" * 40
FILES = ["config.json", "model.safetensors", "consolidated.safetensors"]


class Hub(BaseHTTPRequestHandler):
    main = OLD

    def do_GET(self):
        commit = next((each for each in (OLD, NEW) if each in self.path), Hub.main)
        body, status, headers = json.dumps({"commit": commit}), 200, {"X-Repo-Commit": commit}
        if "gated" in self.path:
            status, headers = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the licence on its page."}
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": name, "size": len(body), "oid": commit} for name in FILES])
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "some/model", "sha": commit, "siblings": [{"rfilename": name} for name in FILES]})
        self.send_response(status)
        etag = hashlib.sha1((self.path.rpartition("/")[2] + body).encode()).hexdigest()
        for name, value in (headers | {"ETag": etag, "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        yield
        server.shutdown()
    local._download.cache_clear()


def test_the_newest_revision_is_fetched_unless_one_is_set_and_its_weights_only_once(monkeypatch):
    first = local.local_model(ModelConfig(name="some/model"), 0)
    assert revision_of(first) == OLD and sorted(path.name for path in first.iterdir()) == FILES[:2]
    monkeypatch.setattr(Hub, "main", NEW)
    local._download.cache_clear()  # as in a new launch
    assert revision_of(local.local_model(ModelConfig(name="some/model"), 0)) == NEW
    assert local.local_model(ModelConfig(name="some/model", revision=OLD), 0) == first


@pytest.mark.parametrize("record", ["revisions", "an earlier release's"])
def test_a_resume_and_an_adapter_keep_their_revision(record, monkeypatch, tmp_path):
    first, folder = local.local_model(ModelConfig(name="some/model"), 0), RunFolder(tmp_path / "run")
    revisions = dict.fromkeys(("some/model", "some/teacher"), OLD) if record == "revisions" else {}
    folder.launch.parent.mkdir(parents=True)
    write_record(folder.launch, LaunchInfo(model_dir=str(first), dtype="float32", revisions=revisions))
    monkeypatch.setattr(Hub, "main", NEW)
    local._download.cache_clear()
    spec = with_stored_revisions(compile_spec(RLConfig(model={"name": "some/model"})), folder)
    assert local.local_model(spec.model, 0) == first and revisions.items() <= spec.revisions.items()
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": "some/model", "revision": OLD})
    )
    assert local.local_model(local.base_of(tmp_path, ModelConfig()), 0) == first


def test_a_refusal_gives_the_hubs_reason():
    with pytest.raises(UserError, match="Accept the licence on its page"):
        local.local_model(ModelConfig(name="some/gated"), 0)
