"""vLLM's attention back end on CPUs. ``_attnkit_vllm`` turns it on, and docs/guides/vllm.md is its guide."""
