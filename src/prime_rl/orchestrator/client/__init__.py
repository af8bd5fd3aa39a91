"""The client of the inference servers, and of served teachers."""
