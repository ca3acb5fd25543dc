"""Every operator in plain fp64, short enough to read as its definition.

The functions take what the operators take, but check nothing, and return fp64 arrays of the same kind. A
``plan`` changes no result, so they do not read it.
"""

from attnkit.reference._serving import (
    compress_kv_cache,
    lightning_indexer,
    paged_attention,
    rope_quant_kvcache,
    sparse_attention,
    write_kv_cache,
)
from attnkit.reference._training import attention, floyd_attention, merge_attention

__all__ = [
    "attention",
    "compress_kv_cache",
    "floyd_attention",
    "lightning_indexer",
    "merge_attention",
    "paged_attention",
    "rope_quant_kvcache",
    "sparse_attention",
    "write_kv_cache",
]
