"""The checks of `check_gpu.py`. Each is a function from a `Bench` to a `Result`, listed in its module's `CHECKS`."""
