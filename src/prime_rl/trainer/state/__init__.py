"""What the trainer writes and reads back: checkpoints, weight updates and models."""
