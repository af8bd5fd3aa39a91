import importlib
import inspect
import pkgutil

import pytest

MODULES = (
    "sparse_capture",
    "packed_masks",
    "streaming",
    "per_request_masks",
    "min_tokens_to_keep",
    "routed_experts",
    "held_outputs",
)


@pytest.fixture(autouse=True)
def restore_vllm(monkeypatch):
    """Undoes whatever patches a test applies."""
    from prime_rl.inference import patches

    for module in MODULES:
        for target in importlib.import_module(f"{patches.__name__}.{module}").PATCH.wrappers:
            path, _, name = target.rpartition(".")
            owner = pkgutil.resolve_name(path)
            monkeypatch.setattr(owner, name, inspect.getattr_static(owner, name))
    monkeypatch.setattr(patches.patching, "_active", set())
    monkeypatch.delenv("PRIME_RL_MASK_PATH", raising=False)
    monkeypatch.delenv("PRIME_RL_MAX_MASK_BYTES", raising=False)
