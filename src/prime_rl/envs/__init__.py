"""Environments: loading them through verifiers, and the taskset and harness that ship with prime_rl."""
