"""The worker processes, in which users' environments and reward functions run."""
