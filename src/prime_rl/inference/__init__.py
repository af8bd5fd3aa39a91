"""The inference server: vLLM, with our routes, patches and CPU platform."""
