"""Servers that all tests share. They stay at policy version 0: a test that updates weights starts its own."""

import pytest

from tests.conftest import SMOLLM2
from tests.integration.servers import start_server


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with start_server(tiny_model, dtype="float32") as server:
        yield server


@pytest.fixture(scope="session")
def smollm2_server():
    with start_server(SMOLLM2) as server:
        yield server
