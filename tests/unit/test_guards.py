import json
import os
import subprocess
import sys

import pytest

from prime_rl import guards
from prime_rl.errors import UserError
from tests.manual import ROOT


def test_only_changed_or_missing_code_is_named(monkeypatch):
    targets = ["httpx:Client.get", "httpx:Client.put", "httpx:Client.post"]
    recorded = {"versions": {"httpx": "1.0"}, "sources": {target: guards.fingerprint(target) for target in targets}}
    monkeypatch.setattr(guards, "RECORDED", recorded)
    (guard := guards.Guard("Our client", targets)).check()
    monkeypatch.setattr("httpx.Client.get", lambda self: None)
    monkeypatch.delattr("httpx.Client.put")
    with pytest.raises(UserError, match=r"Our client supports httpx 1\.0.* in httpx:Client.get, httpx:Client.put\. "):
        guard.check()


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_recorded_fingerprints_are_those_of_every_guard_and_of_the_installed_libraries():
    program = "import json, runpy; print(json.dumps(runpy.run_path('scripts/refresh_fingerprints.py')['current']()))"
    env = os.environ | {"PRIME_RL_CPU": "1"}
    printed = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True)
    assert json.loads(printed.stdout.splitlines()[-1]) == guards.RECORDED
