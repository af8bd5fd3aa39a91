"""Typed settings, and how files and flags become them."""
