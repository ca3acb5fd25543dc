"""The operators: their public functions, and the way from those to the kernels."""
