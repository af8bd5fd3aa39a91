"""Which sources ask for tail draws, and what is refused."""

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError

SAMPLING, LOSS, ALGO = "--orchestrator.train.sampling", "--trainer.loss", "--orchestrator.algo"


def draws(flags, config="tiny"):
    own = compile_spec(load_config(RLConfig, ["@", f"reverse_text/{config}", *flags.split()])).orchestrator
    return own.train.source[0].own_sampling(own.train.sampling).tail_draws


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ("", "tiny", 4),
        (f"{SAMPLING}.top-p 1 {SAMPLING}.regex a+", "tiny", 4),
        (f"{SAMPLING}.top-p 1 {SAMPLING}.stop a", "tiny", 0),
        (f"{LOSS}.type custom {LOSS}.import-path mine.loss", "tiny", 0),
        (f"{LOSS}.kept-mass-coef 1", "tiny", 4),
        (f"{LOSS}.kept-mass-coef 1 {SAMPLING}.tail-samples 16", "tiny", 16),
        (f"{LOSS}.kept-mass-coef 1 {SAMPLING}.tail-samples 0", "tiny", 0),
        (f"{LOSS}.kept-mass-coef 1 --inference.mask-path stock --no-orchestrator.eval", "tiny", 0),
        (f"{LOSS}.kept-mass-coef 0", "tiny", 0),
        (f"{LOSS}.kept-mass-coef 0 {LOSS}.reference-kl 0.1", "tiny", 4),
        (f"{SAMPLING}.replay false {LOSS}.reference-kl 0.1", "tiny", 0),
        ("", "distill", 4),
        (f"{ALGO}.kl forward", "distill", 0),
        (f"{ALGO}.kl-over vocabulary", "distill", 0),
    ],
)
def test_a_source_asks_for_draws_only_if_its_loss_uses_them(flags, config, expected):
    assert draws(flags, config) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SAMPLING}.replay false {LOSS}.kept-mass-coef 1", "kept_mass_coef needs masks"),
        (f"{SAMPLING}.replay false {SAMPLING}.regex a+", "regex rules ids out, so without replay"),
        (f"{SAMPLING}.tail-samples 0 {SAMPLING}.min-tokens 3", "the dense head would count them"),
        (f"{SAMPLING}.replay false {SAMPLING}.tail-samples 4", "tail_samples = 4 needs masks"),
        (f"{SAMPLING}.replay false {LOSS}.kept-mass-power 4", "kept_mass_power needs masks"),
        (f"{LOSS}.kept-mass-coef 0 {LOSS}.kept-mass-power 16", "does nothing unless kept_mass_coef"),
        (
            f"{SAMPLING}.tail-samples 4 --inference.mask-path bitset",
            'tail draws .* need inference.mask_path = "sparse"',
        ),
    ],
)
def test_draws_and_the_term_are_refused_where_they_cannot_be_had(flags, message):
    with pytest.raises(UserError, match=message):
        draws(flags)


@pytest.mark.parametrize(
    ("keys", "replay", "expected"),
    [
        ({}, True, (50, 16, True)),
        ({"type": "gspo"}, True, (50, 16, True)),
        ({}, False, (0, 0, False)),
        ({"kept_mass_coef": 0}, True, (0, 0, False)),
        ({"kept_mass_coef": 2}, True, (2, 0, False)),
        ({"kept_mass_power": 4}, True, (50, 4, True)),
        ({"kept_mass_per_id": False}, True, (50, 16, False)),
        ({"type": "custom", "import_path": "mine.loss"}, True, (0, 0, False)),
    ],
)
def test_the_term_is_on_by_default_exactly_for_a_built_in_loss_with_replay(keys, replay, expected):
    loss = LossConfig(**keys).resolved(replay)
    assert (loss.kept_mass_coef, loss.kept_mass_power, loss.kept_mass_per_id) == expected
