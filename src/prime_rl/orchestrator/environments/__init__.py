"""The sources, their tasks, and the worker processes in which users' code runs."""
