"""RL training for language models with exact, sparse sampling replay."""
