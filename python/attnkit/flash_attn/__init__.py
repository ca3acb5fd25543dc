"""The seven functions of the package ``flash_attn`` 2.8, with its signatures and meanings.

They take fp32 too. docs/drop_in.md says what differs.
"""

from attnkit.flash_attn._batched import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from attnkit.flash_attn._kvcache import flash_attn_with_kvcache
from attnkit.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
