"""ATB's all-int8 decode, with the probabilities rounded in the chip's own tiles of keys.

Where a tile ends decides which small probabilities round to 0. Our kernel's tiles have 64 keys and ATB's up
to 512, so this is done in array operations.
"""

import math
from typing import Any

from attnkit._arrays import AnyArray, cast, empty, in_huge_pages, indices, library_of, rows_at
from attnkit.ascend._tiling import PLATFORMS

_CORES = PLATFORMS["910B"]["cube_cores"]
_LOWEST = -1e300


def tiles_of(
    lengths: list[int], heads: int, kv_heads: int, block: int, sizes: tuple[int, int]
) -> tuple[int, int]:
    """The keys that a core takes, and those in a tile. ``sizes`` are the keys' and the values' channels."""
    sequences, longest, widest = sum(map(bool, lengths)), max(lengths), min(max(sizes), 512)
    is_long = longest > 256 * _CORES and sequences < 0.8 * _CORES
    shares = _CORES if is_long else math.ceil(_CORES / sequences) if sequences * heads < 0.8 * _CORES else 1
    shares = 1 if widest > 256 or sizes[0] != sizes[1] else shares  # the kernel for MLA never splits keys
    share = math.ceil(math.ceil(longest / block) / shares) * block
    tile = 2 * block if block <= 64 and 2 * block * widest <= 16384 else block
    tile = 128 if block >= 128 and sizes == (256, 256) else tile
    if block in (64, 128) and min(longest, share) >= 256 >= widest:
        moves_four_heads = heads == kv_heads and max(sizes) <= 128 and not (sizes[0] % 32 or sizes[1] % 32)
        takes_512 = (
            min(longest, share) >= 512 and widest <= 128 and not moves_four_heads and heads < 32 * kv_heads
        )
        tile = 512 if takes_512 else 256
    return share, tile


def attend_in_tiles(
    query: AnyArray, keys: AnyArray, values: AnyArray, lengths: list[int], tensors: dict[str, Any]
) -> None:
    """The call has been checked. ``tensors`` has ``paged_attention``'s other arguments, and ATB's scales."""
    mask, out, (block, kv_heads) = tensors.get("mask"), tensors["out"], keys.shape[1:3]
    library = library_of(out)
    share, tile = tiles_of(lengths, query.shape[1], kv_heads, block, (keys.shape[3], values.shape[3]))

    def by_head(x: AnyArray) -> AnyArray:
        return None if x is None else cast(x, library.float64).reshape(kv_heads, -1, 1)

    for row, sequence in enumerate(i for i, length in enumerate(lengths) if length):
        length = lengths[sequence]
        starts = [
            s for first in range(0, length, share) for s in range(first, min(first + share, length), tile)
        ]
        places = indices(query, starts)[:, None] + indices(query, range(tile))
        is_key = places < indices(query, [*starts[1:], length])[:, None]
        places = (places * is_key).reshape(-1)
        pages = tensors["block_tables"][sequence, : math.ceil(length / block)]
        key, value = (_in_tiles(rows_at(x, pages), places, tile) for x in (keys, values))
        products = cast(query[row], library.float32).reshape(kv_heads, -1, key.shape[3]) @ key.swapaxes(2, 3)
        scores = products * (by_head(tensors["kDescale"]) * tensors["scale"])
        if mask is not None:
            terms = library.broadcast_to(
                mask[row if len(mask) > 1 else 0][:, places], (query.shape[1], len(places))
            )
            scores += library.moveaxis(
                cast(terms, library.float32).reshape(kv_heads, -1, len(starts), tile), 2, 0
            )
        scores = library.where(is_key[:, None, None], scores, -math.inf)
        codes, factors = _rounded(
            scores, [start % share == 0 for start in starts], by_head(tensors.get("pScale"))
        )
        result = ((codes @ value) * factors).sum(0) * by_head(tensors["vDescale"])
        out[row] = cast(cast(result, library.float32), out.dtype).reshape(out.shape[1:])


def _in_tiles(blocks: AnyArray, places: AnyArray, tile: int) -> AnyArray:
    """The codes at ``places`` as [tiles, Hkv, keys, D]. Within a tile, fp32 holds their products exactly."""
    rows = rows_at(blocks.reshape(-1, *blocks.shape[2:]), places)
    tiles = rows.reshape(-1, tile, *rows.shape[1:]).swapaxes(1, 2)
    floats = in_huge_pages(empty(tiles, tiles.shape, library_of(tiles).float32))
    floats[...] = tiles
    return floats


def _rounded(scores: AnyArray, starts_a_core: list[bool], levels: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Each ``exp(score - top) * levels`` as an integer, and what 1 stands for in each tile and head.

    Without ``levels`` there are 127, and the top is the tile's largest score. With them it is the
    largest that the core has met, and they stay in the result.
    """
    library = library_of(scores)
    tops = library.amax(scores, 3)[..., None].clip(_LOWEST, None)  # a mask may hide a whole tile
    for index, is_first in enumerate(starts_a_core):
        if levels is not None and not is_first:
            tops[index] = library.maximum(tops[index], tops[index - 1])
    weights, rescale = library.exp(scores - tops), library.exp(tops - library.amax(tops, 0))
    total = (weights.sum(3)[..., None] * rescale).sum(0).clip(1e-30, None)
    codes = library.round(
        cast(cast(weights * (127 if levels is None else levels), library.float32), library.float16)
    )
    return cast(codes, library.float32), rescale / (total * 127 if levels is None else total)
