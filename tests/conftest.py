import gc
import os
import subprocess

import pytest

from prime_rl.entrypoints.command import allow_bytecode
from prime_rl.launcher.processes import ENVIRONMENT
from prime_rl.models.gpus import visible_gpus
from tests import preloaded

allow_bytecode()

# Set before any library reads them, and inherited by every process that a test starts.
os.environ.update(
    ENVIRONMENT,
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # a worker has one core, and two threads on it spend their time waiting for each other
    GOMP_SPINCOUNT="100",  # where there are more, idle ones sleep at once
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS_AND_KERNELS = {"integration", "inference", "patches", "sampler", "replay"}  # folders of tests
TEMPLATE = None if visible_gpus() else preloaded.Template()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out servers, kernels, and tests marked `slow`")
    parser.addoption("--cold", action="store_true", help="start every process as a new interpreter")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and collection_path.name in SERVERS_AND_KERNELS else None


def pytest_collection():
    gc.disable()  # as our processes do for their imports, which make millions of objects that never die


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_warm = "integration" in item.path.parts or item.get_closest_marker("preloaded")
    is_cold = item.config.getoption("cold") or item.get_closest_marker("cold")
    subprocess.Popen._execute_child = TEMPLATE.start if TEMPLATE and is_warm and not is_cold else preloaded.real_start
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def two_threads():
    """For the tests of kernels that split their work among torch's threads."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a 3-layer Qwen3 with random weights and 128 character tokens."""
    from prime_rl.configs.shared import RandomModelConfig
    from prime_rl.tiny_model import save_random_model

    directory = tmp_path_factory.mktemp("tiny-model")
    save_random_model(RandomModelConfig(), directory)
    return directory


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, worker_id):
    """Tests share their warm starts with one another, and never with the user's runs."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    os.environ["PRIME_RL_CACHE"] = os.environ.get("PRIME_RL_TEST_CACHE") or str(shared / "cache")
