"""PyTorch's ``scaled_dot_product_attention`` on attnkit. docs/drop_in.md is its full reference."""
