"""Prepares a run, starts its processes and watches them."""
