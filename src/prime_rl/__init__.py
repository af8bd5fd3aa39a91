"""RL training for language models with exact, sparse sampling replay."""

TYPE_CHECKING = False  # as `typing`'s, whose import would take most of this one's time
if TYPE_CHECKING:
    from prime_rl.launcher.train import train
    from prime_rl.sampler import Sampler
    from prime_rl.trainer.trainer import Trainer

__all__ = ["Sampler", "Trainer", "train"]
_MODULES = {"Sampler": "sampler", "Trainer": "trainer.trainer", "train": "launcher.train"}


def __getattr__(name: str) -> object:
    """Import each public name when it is first used, so that no process pays for the libraries of another."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
