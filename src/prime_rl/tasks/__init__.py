"""What a model is trained on: tables, conversations, rewards and environments."""
