"""Replace the served weights in place, and prove that the engine then holds the trained ones."""
