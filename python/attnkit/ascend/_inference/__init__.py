"""Inference attention: CANN's one operator, and the torch_npu functions that call it."""
