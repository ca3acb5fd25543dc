"""CANN's FlashAttentionScore, for training, and its gradient."""

from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from attnkit._arrays import HAVE_TORCH, AnyArray, autocast, indices
from attnkit._ops import training_operators
from attnkit._ops.seeds import as_seed
from attnkit.ascend import _layouts, _sequences
from attnkit.ascend._contracts import (
    integer,
    refuse_given,
    require,
    require_mode,
    require_of_chip,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._sequences import NO_LIMIT, Band, Batch

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_PREFIX, _COMPRESSED_PREFIX = 5, 6
_LANES = 8  # each statistic is repeated to fill 32 bytes


class _Call(NamedTuple):
    """The arguments that the two directions share."""

    op: str
    head_num: int
    layout: str
    softmax_layout: str
    scale: float
    keep_prob: float
    sparse_mode: int
    limits: tuple[int, int]
    prefix: Any
    ends: tuple[Any, Any]

    def view(self, name: str, x: AnyArray, heads: int | None = None) -> AnyArray:
        require_tensors(self.op, **{name: x})
        return _layouts.from_layout(self.op, name, x, self.layout, heads or self.head_num)

    def operands(self, query: AnyArray, key: AnyArray, value: AnyArray) -> tuple[Batch, dict[str, AnyArray]]:
        op = self.op
        require_mode(op, "input_layout", self.layout, "BSH", "SBH", "BSND", "BNSD", "TND")
        require_mode(op, "softmax_layout", self.softmax_layout, "", *["TND"] * (self.layout == "TND"))
        require(integer(f"{op}: head_num", self.head_num) > 0, f"{op}: head_num needs to be above 0")
        require_tensors(op, key=key)
        query = self.view("query", query)
        require_of_chip(query.shape[-1] <= 768, f"{op}: the head size is above the 768 that fit")
        require(
            key.ndim == len(self.layout), f"{op}: key has shape {list(key.shape)}, but needs {self.layout}"
        )
        has_heads = "N" in self.layout
        kv_heads = (
            key.shape[self.layout.index("N")] if has_heads else key.shape[-1] // max(query.shape[-1], 1)
        )
        key, value = self.view("key", key, kv_heads), self.view("value", value, kv_heads)
        if query.ndim == 4:
            batch = Batch([query.shape[1]] * len(query), [key.shape[1]] * len(query))
            require(len(key) == len(value) == len(query), f"{op}: the operands differ in sequences")
        else:
            names, operands = ("actual_seq_qlen", "actual_seq_kvlen"), (query, key)
            pairs = zip(names, self.ends, operands, strict=True)
            batch = Batch(*(_layouts.packed_lengths(op, name, ends, len(x)) for name, ends, x in pairs))
            require(len(batch.queries) == len(batch.keys), f"{op}: {' and '.join(names)} differ in length")
            require(len(key) == len(value), f"{op}: key and value differ in tokens")
            query, key, value = query[: sum(batch.queries)], key[: sum(batch.keys)], value[: sum(batch.keys)]
        return batch, {"query": query, "key": key, "value": value}

    def options(self, batch: Batch, like: AnyArray, atten_mask: AnyArray, pse: AnyArray) -> dict[str, Any]:
        op, mode = self.op, self.sparse_mode
        require_mode(op, "sparse_mode", mode, *range(7))
        is_share = isinstance(self.keep_prob, Real) and 0 < float(self.keep_prob) <= 1
        require(is_share, f"{op}: keep_prob is {self.keep_prob!r}, but needs to be in (0, 1]")
        limits = [integer(f"{op}: pre_tockens or next_tockens", limit) for limit in self.limits]
        if atten_mask is None:  # CANN then does not read the mode
            band, mask = Band(), None
        elif mode in (_PREFIX, _COMPRESSED_PREFIX):
            band, mask = Band(), self._causal_after_prefix(batch, like)
        else:
            band, mask = _sequences.sparse_mode_of(op, batch, self.head_num, mode, atten_mask, *limits)
        if pse is not None:
            require_tensors(op, pse=pse)
            require(pse.is_floating_point(), f"{op}: pse needs to hold floats")
            require(
                pse.ndim == 4, f"{op}: pse has shape {list(pse.shape)}, but needs [B or 1, N, Sq or 1, Skv]"
            )
            pse = pse.float() * self.scale  # CANN adds it before it scales
            full = pse.expand(-1, -1, max(batch.queries), -1) if pse.shape[2] == 1 else pse
            mask = _sequences.both(mask, batch.cropped(op, "pse", full, self.head_num))
        packing = batch.packing(like) if self.layout == "TND" else {}
        return (
            batch.options(like, band, mask) | packing | {"scale": self.scale, "dropout": 1 - self.keep_prob}
        )

    def _causal_after_prefix(self, batch: Batch, like: AnyArray) -> AnyArray:
        prefix = _layouts.integers(self.op, "prefix", self.prefix)
        require(len(prefix) == len(batch.keys), f"{self.op}: prefix needs a length for each sequence")
        in_prefix = indices(like, range(max(batch.keys))) < indices(like, prefix)[:, None, None, None]
        return (batch.offsets(like) <= 0) | in_prefix

    def head_major_rows(self, batch: Batch, like: AnyArray) -> AnyArray:
        """Where [token, head] lies among the T * N rows of statistics that are [N, S] for each sequence."""
        sequences, numbers = batch.places(like)
        starts = torch.arange(len(numbers), device=like.device) - numbers
        heads = torch.arange(self.head_num, device=like.device)
        return (starts * self.head_num + numbers)[:, None] + heads * indices(like, batch.queries)[
            sequences, None
        ]

    def to_cann(self, batch: Batch, statistic: AnyArray, tokens: int) -> AnyArray:
        if self.layout != "TND":
            statistic = statistic.mT
        elif self.softmax_layout != "TND":
            rows = self.head_major_rows(batch, statistic)
            statistic = torch.empty_like(statistic).put_(rows, statistic)
        return self.padded(statistic[..., None].expand(*statistic.shape, _LANES), tokens).contiguous()

    def from_cann(self, batch: Batch, name: str, statistic: AnyArray, query: AnyArray) -> AnyArray:
        require_tensors(self.op, **{name: statistic})
        if self.layout != "TND":
            require_shape(self.op, name, statistic, len(query), self.head_num, query.shape[1], _LANES)
            return statistic[..., 0].mT
        require_shape(self.op, name, statistic[: len(query)], len(query), self.head_num, _LANES)
        lane = statistic[: len(query), :, 0]
        return lane if self.softmax_layout == "TND" else lane.take(self.head_major_rows(batch, lane))

    def padded(self, x: AnyArray, tokens: int) -> AnyArray:
        """Under TND, rows past the last sequence are 0."""
        if self.layout != "TND" or len(x) == tokens:
            return x
        return torch.cat([x, x.new_zeros(tokens - len(x), *x.shape[1:])])


@with_ascend_errors
def npu_fusion_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    head_num: int,
    input_layout: str,
    pse: AnyArray = None,
    padding_mask: AnyArray = None,
    atten_mask: AnyArray = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = NO_LIMIT,
    next_tockens: int = NO_LIMIT,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: AnyArray = None,
    dropout_mask: AnyArray = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray, int, int, int]:
    """Returns the output, softmax_max, softmax_sum, an empty tensor, and dropout's seed, offset and size.

    The output is differentiable in the query, key, value, ``pse`` and ``sink``.
    """
    op = "npu_fusion_attention"
    refuse_given(op, padding_mask=padding_mask, dropout_mask=dropout_mask)
    require_mode(op, "inner_precise", inner_precise, 0, 1, 2, 3)
    limits, ends = (pre_tockens, next_tockens), (actual_seq_qlen, actual_seq_kvlen)
    call = _Call(
        op,
        head_num,
        str(input_layout).upper(),
        softmax_layout,
        scale,
        keep_prob,
        sparse_mode,
        limits,
        prefix,
        ends,
    )
    batch, operands = call.operands(*autocast(query, key, value))
    options = call.options(batch, query, atten_mask, pse)
    if keep_prob < 1:
        seed = seed or int(as_seed(query, None))
        options["seed"] = _mixed(query, seed, offset)
    results = training_operators.attention(**operands, **options, sinks=sink)
    statistics = (call.to_cann(batch, x, len(query)) for x in (results.softmax_max, results.softmax_sum))
    out = _layouts.to_layout(call.padded(results.out, len(query)), call.layout)
    scores = head_num * sum(q * k for q, k in zip(*batch, strict=True))
    return out, next(statistics), next(statistics), out.new_empty(0), seed, offset, scores


def _mixed(like: AnyArray, seed: int, offset: int) -> AnyArray:
    """One seed of ours for CANN's pair. The large odd factor keeps nearby pairs apart."""
    return as_seed(
        like, (integer("seed", seed, 65) + integer("offset", offset) * 0xD1B54A32D192ED03) % (1 << 63)
    )


@with_ascend_errors
def npu_fusion_attention_grad(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    dy: AnyArray,
    head_num: int,
    input_layout: str,
    *,
    pse: AnyArray = None,
    padding_mask: AnyArray = None,
    atten_mask: AnyArray = None,
    softmax_max: AnyArray = None,
    softmax_sum: AnyArray = None,
    softmax_in: AnyArray = None,
    attention_in: AnyArray = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = NO_LIMIT,
    next_tockens: int = NO_LIMIT,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: AnyArray = None,
) -> tuple[AnyArray, ...]:
    """Returns dq, dk, dv, dpse and dsink. The last two are empty without ``pse`` and ``sink``."""
    op = "npu_fusion_attention_grad"
    refuse_given(
        op,
        padding_mask=padding_mask,
        softmax_in=softmax_in if softmax_in is not None and softmax_in.numel() else None,
    )
    require_mode(op, "inner_precise", inner_precise, 0, 1, 2, 3)
    limits, ends = (pre_tockens, next_tockens), (actual_seq_qlen, actual_seq_kvlen)
    call = _Call(
        op,
        head_num,
        str(input_layout).upper(),
        softmax_layout,
        scale_value,
        keep_prob,
        sparse_mode,
        limits,
        prefix,
        ends,
    )
    batch, operands = call.operands(query, key, value)
    with torch.enable_grad():  # autograd carries the mask's gradient back through its scaling and cropping
        bias = pse.detach().requires_grad_(pse.is_floating_point()) if isinstance(pse, torch.Tensor) else pse
        options = call.options(batch, query, atten_mask, bias)
    mask, used = options.pop("mask"), slice(len(operands["query"]) if call.layout == "TND" else None)
    with torch.no_grad():
        found = training_operators.attention_grad(
            **operands,
            **options,
            mask=mask,
            sinks=sink,
            seed=_mixed(query, seed, offset) if keep_prob < 1 else None,
            out=call.view("attention_in", attention_in)[used],
            grad_out=call.view("dy", dy)[used],
            softmax_max=call.from_cann(batch, "softmax_max", softmax_max, operands["query"]),
            softmax_sum=call.from_cann(batch, "softmax_sum", softmax_sum, operands["query"]),
            with_grad_mask=pse is not None,
        )
    pairs = (found.grad_query, query), (found.grad_key, key), (found.grad_value, value)
    gradients = [_layouts.to_layout(call.padded(gradient, len(x)), call.layout) for gradient, x in pairs]
    grad_pse = query.new_empty(0) if pse is None else torch.autograd.grad(mask, bias, found.grad_mask)[0]
    return *gradients, grad_pse, query.new_empty(0) if sink is None else found.grad_sinks


def npu_fusion_attention_v3(*arguments: Any, **options: Any) -> tuple[AnyArray, ...]:
    """:func:`npu_fusion_attention` with tensors for the lengths, the seed and the offset."""
    *results, seed, offset, _ = npu_fusion_attention(*arguments, **options)
    return *results, torch.tensor([seed]), torch.tensor([offset])


def npu_fusion_attention_grad_v3(
    *arguments: Any, seed: AnyArray = None, offset: AnyArray = None, **options: Any
) -> tuple[AnyArray, ...]:
    numbers: dict[str, Any] = {
        name: int(x) for name, x in (("seed", seed), ("offset", offset)) if x is not None
    }
    return npu_fusion_attention_grad(*arguments, **options | numbers)
