"""The console, `metrics.jsonl` and W&B."""
