"""PagedCache, and what it is made of."""
