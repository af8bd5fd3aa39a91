"""Turns batches into new weights."""
