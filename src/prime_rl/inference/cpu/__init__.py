"""What vLLM needs to serve on a CPU from its ordinary wheel, which has no CPU kernels."""
