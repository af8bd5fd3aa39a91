from collections import Counter
from types import SimpleNamespace as Has

import numpy as np
import pytest

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.masks import SamplingMasks
from prime_rl.orchestrator.metrics import mask_metrics


@pytest.mark.parametrize("rows", [1, 2, 7, 101, 300])
@pytest.mark.parametrize("most", [1, 3, 600])
def test_mask_metrics_are_numpys_of_the_sizes(rows, most):
    sizes = np.random.default_rng(rows).integers(1, most + 1, rows)
    turns = [Has(completion=Has(masks=SamplingMasks.from_lists([range(size)], 1000))) for size in sizes]
    group = Has(source=Has(sampling=TrainSamplingConfig(top_p=0.9)), kept=[Has(turns=turns)])
    metrics, histogram = mask_metrics([group])
    expected = {
        "mask_size/mean": sizes.mean(),
        "mask_size/p50": np.percentile(sizes, 50),
        "mask_size/p99": np.percentile(sizes, 99),
        "mask_size/max": sizes.max(),
        "singleton_fraction": (sizes == 1).mean(),
        "wide_fraction": (sizes > 512).mean(),
    }
    assert {name: metrics[f"replay/{name}"] for name in expected} == pytest.approx(expected)
    assert histogram == Counter(1 << (int(size) - 1).bit_length() for size in sizes)
