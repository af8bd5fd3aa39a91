"""Rollouts through verifiers, advantages, batches and evals."""
