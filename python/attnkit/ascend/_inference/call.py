"""CANN's FusedInferAttentionScore, which torch_npu's functions for inference attention come down to."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

from attnkit._arrays import HAVE_TORCH, AnyArray, in_huge_pages, indexable, indices, rows_at
from attnkit.ascend import _layouts, _sequences
from attnkit.ascend._contracts import (
    AscendError,
    integer,
    require,
    require_indices,
    require_mode,
    require_of_chip,
    require_optional_tensors,
    require_shape,
    require_tensors,
)
from attnkit.ascend._sequences import NO_LIMIT, Band, Batch

if TYPE_CHECKING or HAVE_TORCH:
    import torch

# Before an underscore stands the inputs' layout, and after it the output's.
_LAYOUTS = ["BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD"]
_LAYOUTS += ["BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"]
_BY_CHANNEL, _BY_TOKEN, _BY_HEAD, _BY_TOKEN_AND_HEAD, _BY_SLOT, _BY_SLOT_AND_HEAD = range(6)


class Dequantisation(NamedTuple):
    """A cache holds codes for ``(code + offset) * scale``. The mode says what the two vary with."""

    scale: AnyArray = None
    offset: AnyArray = None
    mode: int = _BY_CHANNEL


@dataclasses.dataclass
class Inference:
    """One call. ``op`` is the function that errors name."""

    op: str
    query: AnyArray
    key: AnyArray
    value: AnyArray
    heads: int
    kv_heads: int
    scale: float
    input_layout: str
    query_lengths: Any = None
    key_lengths: Any = None
    atten_mask: AnyArray = None
    pse_shift: AnyArray = None
    sparse_mode: int = 0
    pre_tokens: int = NO_LIMIT
    next_tokens: int = NO_LIMIT
    inner_precise: int = 0
    block_table: AnyArray = None
    block_size: int = 0
    query_rope: AnyArray = None
    key_rope: AnyArray = None
    sinks: AnyArray = None
    query_scale: AnyArray = None
    key_codes: Dequantisation = Dequantisation()  # noqa: RUF009
    value_codes: Dequantisation = Dequantisation()  # noqa: RUF009
    out_scale: AnyArray = None
    out_offset: AnyArray = None
    returns_lse: bool = False
    decodes_apart: bool = True  # whether single queries go to CANN's decode, which has no sparse modes

    def __post_init__(self) -> None:
        op = self.op
        require_tensors(op, query=self.query, key=self.key, value=self.value)
        optional = (
            "pse_shift",
            "block_table",
            "query_rope",
            "key_rope",
            "query_scale",
            "out_scale",
            "out_offset",
        )
        require_optional_tensors(op, **{name: vars(self)[name] for name in optional})
        require_mode(op, "input_layout", self.input_layout, *_LAYOUTS)
        require_mode(op, "sparse_mode", self.sparse_mode, 0, 1, 2, 3, 4)
        require_mode(op, "inner_precise", self.inner_precise, 0, 1, 2, 3)  # we are always as the most precise
        self.heads = integer(f"{op}: the number of heads", self.heads)
        self.kv_heads = integer(f"{op}: num_key_value_heads", self.kv_heads) or self.heads
        if min(self.heads, self.kv_heads) <= 0 or self.heads % self.kv_heads:
            raise AscendError(
                f"{op}: {self.heads} heads need to be a multiple of the {self.kv_heads} KV heads"
            )
        has_rope = self.query_rope is not None
        require(has_rope == (self.key_rope is not None), f"{op}: query_rope and key_rope need each other")
        require(
            self.out_offset is None or self.out_scale is not None, f"{op}: the output's offset needs a scale"
        )
        self._layout, _, out_layout = self.input_layout.partition("_")
        self._out_layout = out_layout or self._layout
        self._query = _layouts.from_layout(op, "query", self.query, self._layout, self.heads)
        self._dtype = self.query_rope.dtype if has_rope else self.query.dtype
        is_16_bit = self._dtype in (torch.float16, torch.bfloat16)
        require_of_chip(is_16_bit, f"{op}: query has dtype {self._dtype}, but needs float16 or bfloat16")
        require_of_chip(self.heads <= 256, f"{op}: there are {self.heads} heads, but at most 256 fit")
        require_of_chip(self._query.shape[-1] <= 512, f"{op}: the head size is above the 512 that fit")
        self._key, self._value = self._keys("key", self.key), self._keys("value", self.value)

    @property
    def _is_single(self) -> bool:
        return bool(self._query.ndim == 4 and self._query.shape[1] == 1)

    def empty_results(self) -> tuple[AnyArray, AnyArray]:
        rows, value = self._query.shape[:-1], self._value
        channels = value.shape[3:].numel() if value.ndim == 5 else value.shape[-1]
        out = self.query.new_empty(
            (*rows, channels), dtype=self._dtype if self.out_scale is None else torch.int8
        )
        return self._laid_out(out, out.new_empty(rows, dtype=torch.float32))

    def run(self) -> tuple[AnyArray, AnyArray]:
        batch = self._batch()
        query, key, value, tables = self._query, self._key, self._value, self.block_table
        options = self._dequantisation("key", self.key_codes) | self._dequantisation(
            "value", self.value_codes
        )
        visibility = self._visibility(batch)
        if self.query_rope is not None:
            query, key, value, tables = self._with_rope(batch, options)
        else:
            require(self.query_scale is None, f"{self.op}: an int8 query needs query_rope and key_rope")
        options |= {"scale": options.get("scale", self.scale), "sinks": self.sinks}
        value_scale = options.pop("out_factor", None)
        out, lse = _sequences.attend(query, key, value, batch, *visibility, tables, **options)
        out = out if value_scale is None else (out * value_scale).to(self._dtype)
        return self._laid_out(self._quantised(out), lse)

    def _laid_out(self, out: AnyArray, lse: AnyArray) -> tuple[AnyArray, AnyArray]:
        lse_layout = "TND" if "T" in self._layout else "BNSD"
        lse = _layouts.to_layout(lse[..., None], lse_layout) if self.returns_lse else lse.new_empty(0)
        return _layouts.to_layout(out, self._out_layout), lse

    def _keys(self, name: str, x: AnyArray) -> AnyArray:
        """Views keys, values or their rotary part as our operators take them."""
        op = self.op
        require(
            x.dtype != torch.int32, f"{op}: {name} packs int4 in int32, but attnkit does not have that mode"
        )
        require(x.dtype != torch.uint8, f"{op}: {name} has dtype uint8, but needs a float or int8")
        if self.block_table is None:
            return _layouts.from_layout(op, name, x, self._layout, self.kv_heads)
        pages = _layouts.from_pages(op, name, x, self.kv_heads)
        size = pages.shape[1]
        require(size == self.block_size, f"{op}: block_size is {self.block_size}, but {name}'s is {size}")
        require_of_chip(size % 16 == 0 and size <= 1024, f"{op}: block_size needs to be 16, 32, ... or 1024")
        return pages

    def _batch(self) -> Batch:
        op, query, key, tables = self.op, self._query, self._key, self.block_table
        given = None if self._is_single else self.query_lengths  # CANN does not read those of single queries
        queries = _layouts.query_lengths(op, "the list of query lengths", given, query)
        name, count = "the list of KV lengths", len(queries)
        if tables is not None:
            require_indices(op, "block_table", tables)
            require(self.key_lengths is not None, f"{op}: block_table needs {name}")
            has_rows = tables.ndim == 2 and len(tables) >= count
            require(has_rows, f"{op}: block_table has shape {list(tables.shape)}, but needs {count} rows")
            room = tables.shape[1] * key.shape[1]
            return Batch(queries, _layouts.padded_lengths(op, name, self.key_lengths, count, room))
        require_shape(op, "value, by token and head,", self._value, *key.shape[:-1], None)
        if query.ndim == 4:
            require(len(key) == count, f"{op}: key has {len(key)} sequences, but query has {count}")
            return Batch(queries, _layouts.padded_lengths(op, name, self.key_lengths, count, key.shape[1]))
        keys = _layouts.packed_lengths(op, name, self.key_lengths, len(key))
        require(len(keys) == count, f"{op}: there are {count} query lengths, but {len(keys)} KV lengths")
        return Batch(queries, keys)

    def _visibility(self, batch: Batch) -> tuple[Band, AnyArray]:
        op, mode, mask = self.op, self.sparse_mode, self.atten_mask
        limits = (
            integer(f"{op}: pre_tokens", self.pre_tokens),
            integer(f"{op}: next_tokens", self.next_tokens),
        )
        if self._is_single and self.decodes_apart and self.query_rope is None:
            # A mask with two axes then has a row for each sequence.
            mask = None if mode >= 2 else mask[:, None] if getattr(mask, "ndim", 0) == 2 else mask
            mode, limits = 0, (NO_LIMIT, NO_LIMIT)
        band, is_seen = _sequences.sparse_mode_of(op, batch, self.heads, mode, mask, *limits)
        if self.pse_shift is None:
            return band, is_seen
        require(self.pse_shift.is_floating_point(), f"{op}: pse_shift needs to hold floats")
        return band, _sequences.both(is_seen, batch.cropped(op, "pse_shift", self.pse_shift, self.heads))

    def _dequantisation(self, side: str, codes: Dequantisation) -> dict[str, Any]:
        op, cache, heads = self.op, self._key if side == "key" else self._value, self.kv_heads
        require(codes.offset is None or codes.scale is not None, f"{op}: the {side}'s offset needs a scale")
        if codes.scale is None:
            require(cache.dtype == self._dtype, f"{op}: {side} has dtype {cache.dtype}, and no scale")
            return {}
        require(cache.itemsize == 1, f"{op}: {side} has a scale, but its dtype is {cache.dtype}")
        require(cache.ndim > 3, f"{op}: a quantised {side} in TND needs block_table")
        by_token = (
            (_BY_TOKEN, _BY_TOKEN_AND_HEAD) if self.block_table is None else (_BY_SLOT, _BY_SLOT_AND_HEAD)
        )
        require_mode(op, f"the {side}'s quantisation mode", codes.mode, _BY_CHANNEL, _BY_HEAD, *by_token)
        pages, slots = cache.shape[:2]
        shape: tuple[int, ...] = (pages, 1 if codes.mode == by_token[0] else heads, slots)
        if codes.mode not in by_token:
            shape = heads, cache.shape[3:].numel() if codes.mode == _BY_CHANNEL else 1

        def view(x: AnyArray) -> AnyArray:
            require_tensors(op, **{f"the {side}'s scale or offset": x})
            if x.numel() == 1 and codes.mode == _BY_CHANNEL:
                return x.reshape(1, 1)
            fits = x.numel() == torch.Size(shape).numel()
            require(fits, f"{op}: the {side}'s scale or offset is {list(x.shape)}, but needs to hold {shape}")
            x = x.reshape(shape)
            return x if x.ndim == 2 else x.float().mT.expand(pages, slots, heads)[..., None]

        zero = {} if codes.offset is None else {f"{side}_zero": -view(codes.offset)}
        return {f"{side}_scale": view(codes.scale), **zero}

    def _with_rope(self, batch: Batch, options: dict[str, Any]) -> tuple[AnyArray, ...]:
        """Our kernels take a key as one row, so MLA's two parts are copied together from the pages used."""
        op, query, key, value, tables = self.op, self._query, self._key, self._value, self.block_table
        query_rope = _layouts.from_layout(op, "query_rope", self.query_rope, self._layout, self.heads)
        key_rope, last = self._keys("key_rope", self.key_rope), 2 if key.ndim == 3 else 3
        require_shape(op, "query_rope, by token and head,", query_rope, *query.shape[:-1], None)
        require(
            key_rope.shape[:last] == key.shape[:last], f"{op}: key_rope and key differ in tokens or heads"
        )
        require(key_rope.dtype == self._dtype, f"{op}: key_rope and query_rope differ in dtype")
        is_latent = _layouts.is_same_view(key, value)
        if tables is not None:
            counts = indices(query, batch.keys).add(key.shape[1] - 1).div(key.shape[1], rounding_mode="floor")
            is_used = torch.arange(tables.shape[1], device=query.device) < counts[:, None]
            pages, numbers = tables[: len(counts)][is_used].unique(return_inverse=True)
            exists = not len(pages) or (pages[0] >= 0 and pages[-1] < min(map(len, (key, value))))
            require(exists, f"{op}: block_table names a block outside the {len(key)} of the cache")
            tables = torch.zeros_like(is_used, dtype=numbers.dtype).masked_scatter_(is_used, numbers)
            key, key_rope = _blocks(key, pages), _blocks(key_rope, pages)
            value = key if is_latent else _blocks(value, pages)
        if options or self.query_scale is not None:
            query, query_rope, key, value = self._without_codes(options, query, query_rope, key, value)
        whole_key = in_huge_pages(key.new_empty(*key.shape[:-1], key.shape[-1] + key_rope.shape[-1]))
        whole_key[..., : key.shape[-1]], whole_key[..., key.shape[-1] :] = key, key_rope
        value = whole_key[..., : key.shape[-1]] if is_latent else value
        return torch.cat([query, query_rope], -1), whole_key, value, tables

    def _without_codes(self, options: dict[str, Any], *operands: AnyArray) -> tuple[AnyArray, ...]:
        """MLA in 8 bits. The caller has divided the query's rotary part by the query's and key's scales."""
        query, query_rope, key, value = operands
        is_described = self.query_scale is not None and options.keys() == {"key_scale", "value_scale"}
        if not is_described or any(x.numel() != 1 for x in options.values()):
            raise AscendError(
                f"{self.op}: quantised MLA needs a scale for each row of the query, and one each for key "
                "and value"
            )
        layout = self._layout.replace("H", "ND")
        require(
            self.query_scale.numel() == query.shape[:-1].numel(), f"{self.op}: each query row needs a scale"
        )
        in_layout = self.query_scale.reshape(_layouts.to_layout(query[..., :1], layout).shape)
        scale = _layouts.from_layout(self.op, "dequant_scale_query", in_layout, layout, self.heads).float()
        options["scale"] = self.scale * float(options.pop("key_scale"))
        options["out_factor"] = options.pop("value_scale").float()
        return query.float() * scale, query_rope * scale, key.float(), value.float()

    def _quantised(self, out: AnyArray) -> AnyArray:
        if self.out_scale is None:
            return out
        terms = [self.out_scale, torch.zeros(()) if self.out_offset is None else self.out_offset]
        fits = all(x.numel() in (1, out.shape[-2:].numel()) for x in terms)
        require(fits, f"{self.op}: the output's scale and offset need 1 element, or one for each channel")
        scale, offset = (x.float().reshape(() if x.numel() == 1 else out.shape[-2:]) for x in terms)
        return (out.float() * scale + offset).round_().clamp_(-128, 127).to(torch.int8)


def _blocks(cache: AnyArray, numbers: AnyArray) -> AnyArray:
    return rows_at(indexable(cache), numbers).view(cache.dtype).flatten(3)
