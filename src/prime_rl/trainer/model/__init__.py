"""The models that the trainer holds: loading, sharding, attention, LoRA and routing replay."""
