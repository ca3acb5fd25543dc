"""The benchmark: each operator beside its peer and the machine's floor, with its result checked."""
