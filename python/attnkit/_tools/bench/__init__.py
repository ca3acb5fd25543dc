"""The benchmark: it checks each operator, and times it beside a baseline and the hardware's limit."""
