"""What tail draws must be, whichever sampler made them."""

import numpy as np
import torch
from scipy.stats import chisquare


def tail_of(logits, mask):
    """The logprobs among the ids outside the mask, from logits that are at the sampling temperature."""
    return logits.double().cpu().index_fill(0, torch.tensor(mask).long(), -torch.inf).log_softmax(0).numpy()


def assert_drawn_from(tail, ids, logprobs, tolerance=1e-5):
    assert np.isfinite(tail[ids]).all()
    np.testing.assert_allclose(logprobs, tail[ids], atol=tolerance, rtol=1e-6)


def assert_frequencies(tail, ids):
    """Ids that are expected fewer than five times count as one."""
    expected, found = np.exp(tail) * ids.size, np.bincount(ids.ravel(), minlength=len(tail))
    common = expected >= 5
    assert common.sum() > 3 and expected[~common].sum() >= 5
    assert chisquare(*([*each[common], each[~common].sum()] for each in (found, expected))).pvalue > 1e-3
