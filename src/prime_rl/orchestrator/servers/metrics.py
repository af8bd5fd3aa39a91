"""vLLM's own metrics, over one step."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

Reading = dict[str, float]

COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits", "num_preemptions")
HISTOGRAMS = (
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_inference_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_generation_tokens",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
)
RATIOS = {
    **{f"inference/agg/{name}": (f"{name}_sum", f"{name}_count") for name in HISTOGRAMS},
    "inference/request_time": ("request_inference_time_seconds_sum", "request_inference_time_seconds_count"),
    "inference/decode_time_per_token": ("request_decode_time_seconds_sum", "request_generation_tokens_sum"),
    "inference/prefix_cache_hit_rate": ("prefix_cache_hits_total", "prefix_cache_queries_total"),
}
_SERIES = {f"{name}_total" for name in COUNTERS} | {name for pair in RATIOS.values() for name in pair}
_PREFIXES = tuple(f"vllm:{name}{{" for name in _SERIES)


def parse_metrics(text: str) -> Reading:
    """The series that we report, each summed over its labels. The parser is slow, so it sees only their lines."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(_PREFIXES))
    reading: Reading = defaultdict(float)
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            reading[sample.name.removeprefix("vllm:")] += sample.value
    return dict(reading)


def tokens_done(reading: Reading) -> float:
    return reading.get("prompt_tokens_total", 0) + reading.get("generation_tokens_total", 0)


def summarise(spans: Sequence[tuple[Reading, Reading]]) -> dict[str, float]:
    """From each server's readings before and after: what the counters rose by, and the histograms' means."""
    rise: Counter[str] = Counter()
    for before, after in spans:
        rise.update({name: value - before.get(name, 0) for name, value in after.items()})
    counts = {f"inference/agg/{name}": rise[f"{name}_total"] for name in COUNTERS if f"{name}_total" in rise}
    counts["inference/requests"] = rise["request_inference_time_seconds_count"]
    # vLLM counts a run of tokens that its engine held back as one gap, so the gaps are counted here.
    gaps = rise["generation_tokens_total"] - rise["time_to_first_token_seconds_count"]
    rise["inter_token_latency_seconds_count"] = max(gaps, rise["inter_token_latency_seconds_count"])
    return counts | {name: rise[top] / rise[bottom] for name, (top, bottom) in RATIOS.items() if rise[bottom] > 0}
