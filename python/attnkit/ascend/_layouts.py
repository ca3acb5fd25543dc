"""ATB's layouts as views. Splitting or moving an axis never copies."""

from attnkit._arrays import AnyArray, library_of


def from_nz(cache: AnyArray, heads: int) -> AnyArray:
    """Views an NZ cache [P, heads * D / c, S, c] as [P, S, heads, D / c, c]."""
    pages, groups, slots, channels = cache.shape
    by_head = cache.reshape(pages, heads, groups // max(heads, 1), slots, channels)
    return library_of(cache).moveaxis(by_head, 3, 1)
