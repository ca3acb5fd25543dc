"""The attention back end for vLLM on CPUs. ``_attnkit_vllm`` turns it on, and docs/vllm.md is its guide."""
