"""A bound on the error of every element of a result, from the roundings that the kernels may make.

Each bound is in proportion to its own row's terms, so a wrong row cannot hide beside larger ones. One set
of bounds serves every back end: it allows each rounding that any of them makes.

Attention's roundings are too many to add up in the worst case, which would allow a long bf16 row a tenth
of its value. So they are taken as independent and uniform, each within some +-a, and followed to first
order. A "spread" is the sum of a^2 over the roundings that reach a value. By Hoeffding's argument the
error then exceeds DEVIATIONS * sqrt(spread) with a chance under 2 exp(-3 DEVIATIONS^2 / 2), or 1e-10.
The operators with few roundings have worst-case bounds.

No bound includes the last rounding, to the result's dtype: `assert_within` adds that.
"""

import dataclasses
import math
import statistics

import torch
from attention_cases import additive, allowed_error, kv_heads_of, largest_error, quantization_of, result_shape
from dense_cases import batches_of, joined
from drawing import CODE_RANGES, FP8

DEVIATIONS = 4
U = 2.0**-24  # fp32's unit roundoff
FLUSHED = 1e-30  # covers the weights and products that underflow in fp32


def half_ulp(x, dtype):
    info = torch.finfo(dtype)
    return info.eps / 2 * x.abs().clamp(min=info.tiny).log2().floor().exp2()


def assert_within(result, exact, bound, label=""):
    """Every element has to be a rounding, to its dtype, of a number within `bound` of the exact one."""
    assert result.shape == exact.shape, label
    error = (result.double() - exact).abs()
    allowed = bound + half_ulp(exact.abs() + bound, result.dtype) + FLUSHED
    wrong = ~((result == exact) | ((error <= allowed) & allowed.isfinite()))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{label}: element {at} is {result[at]:.9g}, but needs to be within {allowed[at]:.3g} of "
            f"{exact[at]:.9g}; {wrong.sum()} of {wrong.numel()} are out of bounds"
        )


def bound_of(spread):
    return DEVIATIONS * spread.sqrt()


def luck_over_few_rows(exact_out, bound, few=1000):
    """Over few rows PyTorch's largest error is often small by luck, so one rounding is allowed beside it: one
    as large as all of the worst element's together."""
    rows_that_see_a_key = int(exact_out.any(-1).sum())
    return float(bound.max()) / DEVIATIONS if 0 < rows_that_see_a_key < few else 0.0


def luck_of_result(name, dtype, exact_out, bound):
    """In 16 bits PyTorch rounds its scores and we do not, so its luck cannot decide.

    An lse has one error a row. Of two equally accurate results, one's largest error is four times the other's
    in 1 of 6 calls with one row, but in under 1 of 10^4 with 16.
    """
    few = {"out": 1000, "lse": 16}[name]
    return luck_over_few_rows(exact_out, bound, few) if dtype == torch.float32 else 0.0


def assert_typically_near_unfused(function, cases):
    """A case is a call, PyTorch's output and the exact one. The median of many needs no room for luck."""
    ratios = [
        largest_error(function(**call), exact) / error
        for call, unfused, exact in cases
        if (error := largest_error(unfused, exact))
    ]
    assert len(ratios) > 20
    assert statistics.median(ratios) < 1.5


def expectations_of(exact, bounds, unfused):
    """For out and for lse: the exact result, each element's bound, and the largest error allowed."""
    allowed = [
        allowed_error(baseline, wanted) + luck_of_result(name, unfused[0].dtype, exact[0], bound)
        for name, baseline, wanted, bound in zip(("out", "lse"), unfused, exact, bounds, strict=True)
    ]
    return list(zip(exact, bounds, allowed, strict=True))


def sum_spread(count, total_squared, squared_terms):
    """Each of an fp32 sum's `count` steps rounds a partial sum: a drift to the total plus a random walk."""
    return U**2 * count * (total_squared + squared_terms)


def on_a_grid(x, half_step):
    """The `a` of rounding to a fixed step. What rounds to 0 is lost whole, as if uniform in +-sqrt(3) x."""
    return (math.sqrt(3) * x.abs()).clamp(max=half_step)


def as_operand(x, dtype):
    """The `a` of rounding x for a GEMM in `dtype`, as bf16 dot products and tensor cores need."""
    info = torch.finfo(dtype)
    relative = info.eps / 2 * x.abs()
    return relative.maximum(on_a_grid(x, info.eps / 2 * info.tiny)) if dtype == torch.float16 else relative


@dataclasses.dataclass(frozen=True)
class Axes:
    """The einsum letters of an attention, without the channel `d`. Scores have the rows' axes, then `j`."""

    rows: str
    keys: tuple  # Floyd attention's key is the sum of two

    def dots(self, rows, keys):
        """As in Q K^T."""
        return [torch.einsum(f"{self.rows}d,{k}d->{self.rows}j", rows, x) for k, x in self._each(keys)]

    def over_keys(self, scores, keys):
        """As in P V."""
        return [torch.einsum(f"{self.rows}j,{k}d->{self.rows}d", scores, x) for k, x in self._each(keys)]

    def over_rows(self, scores, rows):
        """As in P^T dO."""
        return [torch.einsum(f"{self.rows}j,{self.rows}d->{k}d", scores, rows) for k in self.keys]

    def _each(self, keys):
        return zip(self.keys, keys, strict=True)


def squares(tensors):
    return [x * x for x in tensors]


def row_sums(x):
    return x.sum(-1, keepdim=True)


@dataclasses.dataclass
class Terms:
    """What the gradient of a broadcast operand adds up: a term for each score, or for each row."""

    values: torch.Tensor
    spread: torch.Tensor
    shared: tuple = ()  # the `a` of each error that is the same for all the keys of a row

    def sums_to(self, shape, regroup=lambda x: x):
        """The count, the total, the squares and the spread of each element's terms. They add across calls."""
        spread = self.spread
        for a in self.shared:
            spread = spread + (a * row_sums(a) if shape[-1:] in ((), (1,)) else a**2)
        parts = torch.ones_like(self.values), self.values, self.values**2, spread
        return torch.stack([regroup(x).sum_to_size(shape) for x in parts])


def bound_of_sums(sums):
    count, total, squared_terms, spread = sums
    return bound_of(spread.clamp(min=0) + sum_spread(count, total**2, squared_terms))


@dataclasses.dataclass
class Attention:
    """Any of the attentions in fp64, with the spreads of its steps. Its GEMMs' operands have `dtype`."""

    axes: Axes
    dtype: torch.dtype
    query: torch.Tensor
    keys: list
    values: list
    scale: float
    softcap: float | None = None
    slot_bias: torch.Tensor | float = 0.0
    biases: tuple = ()  # added after the softcap
    sinks: torch.Tensor | float = -math.inf
    gains: torch.Tensor | float = 1.0  # dropout's
    key_count: int | None = None  # how many terms a row adds up, if not its visible keys
    code_dot_spread: torch.Tensor | float = 0.0  # what a quantised cache adds to a dot product's spread

    def __post_init__(self):
        self._score()
        self._softmax()

    def _dots(self, rows, keys):
        parts = self.axes.dots(rows, keys)
        terms = sum(self.axes.dots(rows**2, squares(keys)))
        return sum(parts), sum_spread(rows.shape[-1], sum(squares(parts)), terms)

    def _score(self):
        dots, spread = self._dots(self.query, self.keys)
        scores = (dots + self.slot_bias) * self.scale
        # Up to four factors make the scale, and the sum with the slot's bias is rounded too.
        spread = self.scale**2 * (spread + self.code_dot_spread + 5 * U**2 * (dots**2 + self.slot_bias**2))
        self.slope, self.slope_spread = self.scale, 0.0
        if self.softcap:
            tanh = torch.tanh(scores / self.softcap)
            # The kernels' tanh is good to two units in the last place.
            tanh_spread = (1 - tanh**2) ** 2 * spread / self.softcap**2 + (4 * U * tanh) ** 2
            scores, spread = tanh * self.softcap, tanh_spread * self.softcap**2
            self.slope = self.scale * (1 - tanh**2)
            self.slope_spread = (2 * self.scale * tanh) ** 2 * tanh_spread
        for bias in self.biases:
            # A bias such as finfo.min absorbs the score, and its error, in fp64 as it does in fp32.
            absorbs = abs(bias) > 2.0**55 * (scores.abs() + 1)
            scores = scores + bias
            spread = (spread + U**2 * (bias**2 + scores**2)).masked_fill(absorbs, 0)
        self.scores, self.score_spread = scores, spread

    def _softmax(self):
        sinks = torch.as_tensor(self.sinks, dtype=torch.float64).expand(*self.scores.shape[:-1], 1)
        scores = torch.cat([self.scores, sinks], -1)
        hidden = scores.isneginf()
        below = (scores - scores.amax(-1, keepdim=True)).masked_fill_(hidden, 0)
        weights = below.exp().masked_fill_(hidden, 0)
        weights /= row_sums(weights).clamp(min=1)
        # A score's absolute error is its weight's relative one. exp rounds its argument three times (the
        # difference, log2(e) and their product), and is itself good to two units in the last place.
        relative = torch.nn.functional.pad(self.score_spread, (0, 1)).masked_fill_(hidden, 0)
        relative += U**2 * (3 * below**2 + 16)
        self.count = self.key_count or row_sums(~hidden)
        self.weights, self.sink_weight = weights[..., :-1], weights[..., -1:]
        self.relative, self.sink_relative = relative[..., :-1], relative[..., -1:]
        self.passed_to_sum = row_sums(weights**2 * relative)
        self.sum_relative = self.passed_to_sum + U**2 * self.count

    def lse_bound(self):
        """A quantised cache's roundings can shift all of a row's scores alike, which only the lse shows."""
        shift = row_sums((self.weights * self.slope**2 * self.code_dot_spread).where(self.weights > 0, 0))
        return bound_of((self.sum_relative + shift)[..., 0])

    def _weight_spread(self, rounded=True):
        # dp_j = p_j (ds_j - sum_k p_k ds_k), which vanishes for a key that has all the weight. A row's dp_j
        # add up to 0, and so are not independent: that can double the spread.
        p = self.weights
        own = 2 * p**2 * ((1 - 2 * p) * self.relative + self.passed_to_sum).clamp(min=0)
        return (own + as_operand(p, self.dtype) ** 2 if rounded else own) * self.gains**2

    def _over_keys(self, factors, spread, keys):
        """The sum of factors * keys, and its spread. (a + b)^2 is at most 2 (a^2 + b^2)."""
        parts = self.axes.over_keys(factors, keys)
        terms = self.axes.over_keys(len(keys) * spread + sum_spread(self.count, 0, factors**2), squares(keys))
        return sum(parts), sum(terms) + sum_spread(self.count, sum(squares(parts)), 0)

    def _over_rows(self, factors, spread, rows, keys):
        """The bounds of the sums of factors * rows, one for each of `keys`."""
        counts = [factors.numel() / max(x.shape[:-1].numel(), 1) for x in keys]
        totals, passed = self.axes.over_rows(factors, rows), self.axes.over_rows(spread, rows**2)
        terms = self.axes.over_rows(factors**2, rows**2)
        each = zip(counts, totals, terms, passed, strict=True)
        return [bound_of(own + sum_spread(count, total**2, term)) for count, total, term, own in each]

    def _out(self, rounded=True):
        out, spread = self._over_keys(self.weights * self.gains, self._weight_spread(rounded), self.values)
        return out, spread + U**2 * self.count * out**2  # the divisor is a sum too

    def out_bound(self, code_spread=0.0):
        out, spread = self._out()
        # Equal weights are all rounded the same way, so their errors add up. The same term covers a divisor
        # that sums the weights as they were rounded.
        return bound_of(spread + code_spread) + as_operand(out, self.dtype)

    def _delta(self, grad_out, grad_lse, dp, out_is_rounded):
        """dO . O - dlse, and its spread."""
        out, out_spread = self._out(rounded=False)
        terms = grad_out * out
        along_out = row_sums(terms)
        delta = along_out - grad_lse
        spread = row_sums(grad_out**2 * out_spread)
        spread += row_sums(
            self._weight_spread(rounded=False) * dp**2
        )  # a weight's error reaches every channel
        spread += sum_spread(out.shape[-1], along_out**2 + delta**2, row_sums(terms**2))
        # The output's divisor sums the weights as they were rounded, so what all the values share cancels.
        # Dropout's gain may come before the rounding, and the two sums then round apart.
        drops = torch.as_tensor(self.gains).ne(1).any()
        levers = (dp * self.gains) ** 2 + along_out**2 if drops else (dp - along_out) ** 2
        spread += row_sums(as_operand(self.weights, self.dtype) ** 2 * levers)
        if out_is_rounded:
            spread += row_sums((grad_out * as_operand(out, self.dtype)) ** 2)
        return delta, spread

    def gradient_bounds(self, grad_out, grad_lse=0.0, out_is_rounded=False):
        """Bounds dQ, dK and dV, and gives the terms of the sinks' gradient and of a mask's.

        With dP = dO . V and delta = dO . O - dlse, the scores' gradient is dS = P (dP - delta). The kernels
        take delta from the output that they are given, which is fp32 unless `out_is_rounded`. They compute
        the scores anew, so that a score's error no longer cancels against the row's sum.
        """
        p = self.weights
        dp, dp_spread = self._dots(grad_out, self.values)
        delta, delta_spread = self._delta(grad_out, grad_lse, dp, out_is_rounded)

        relative, before_slope = self.relative + self.sum_relative, p * (dp * self.gains - delta)
        ds, per_delta = before_slope * self.slope, p * self.slope
        ds_spread = ds**2 * relative + as_operand(ds, self.dtype) ** 2 + before_slope**2 * self.slope_spread
        ds_spread += (per_delta * self.gains) ** 2 * dp_spread

        # The errors of delta and of the sum are the same for all the keys of a row.
        dq, dq_spread = self._over_keys(ds, ds_spread, self.keys)
        dq_spread += delta_spread * sum(self.axes.over_keys(per_delta, self.keys)) ** 2
        dq_spread += self.sum_relative * dq**2
        keys = self._over_rows(ds, ds_spread + per_delta**2 * delta_spread, self.query, self.keys)
        kept = p * self.gains
        values = self._over_rows(
            kept, kept**2 * relative + as_operand(kept, self.dtype) ** 2, grad_out, self.values
        )
        # Equal weights are all rounded the same way, so their errors add up.
        totals = self.axes.over_rows(kept, grad_out)
        values = [bound + as_operand(x, self.dtype) for bound, x in zip(values, totals, strict=True)]
        sink_spread = self.sink_weight**2 * (
            delta_spread + delta**2 * (self.sink_relative + self.sum_relative)
        )
        own = before_slope**2 * self.relative + kept**2 * dp_spread
        shared = (p * delta_spread.sqrt(), before_slope * self.sum_relative.sqrt())
        for_sinks, for_mask = Terms(self.sink_weight * delta, sink_spread), Terms(before_slope, own, shared)
        return bound_of(dq_spread), keys, values, for_sinks, for_mask


ONE_HEAD = Axes("ig", ("j",))


def code_dot_spread(query, keys, scale, zero, dtype, are_integers, per_page):
    """What keys of codes add to the dot products' spread, beside a query of `dtype`."""
    # A GPU widens each key to the query's dtype. A CPU takes the codes' and the zero point's dots apart.
    apart = (keys + zero * scale) ** 2 + (zero * scale).expand_as(keys) ** 2
    spread = query**2 @ (as_operand(keys, dtype) ** 2 + sum_spread(keys.shape[1], apart, apart)).T
    if dtype == torch.bfloat16 and are_integers:
        # A CPU rounds the scale-folded query to 16-bit fixed point, or to 15 bits in the widest heads.
        half_step = 2.0**-15 * query.abs().amax(-1, keepdim=True) * scale.abs().amax(-1)
        # A page's zero points meet the query before it is rounded, and any others after.
        spread = spread + half_step**2 * ((keys / scale + zero * per_page) ** 2).sum(-1)
    return spread


def code_out_bound(attention, scale, zero, levels):
    """The output's bound over values of codes, whose weights may be rounded to `levels` steps."""
    p, (values,) = attention.weights, attention.values
    apart = (values + zero * scale) ** 2 + (zero * scale).expand_as(values) ** 2
    spread = p**2 @ as_operand(values, attention.dtype) ** 2 + sum_spread(attention.count, 0, p**2 @ apart)
    # Every code less the zero point has the same fraction, so widening can round them all the same way.
    drift = p @ (as_operand(values, attention.dtype) * (zero != 0))
    if not levels or not p.numel():
        return attention.out_bound(spread) + drift
    # A step is a share of the largest scale-folded weight in a tile, whose keys are at most 63 apart. An int8
    # query's weights pass through fp16 on the way.
    folded = scale.abs().amax(-1)
    largest = torch.nn.functional.max_pool1d(p * folded, 127, 1, 63) / folded
    if len(folded) > 1:  # a GPU does not fold a per-token scale
        largest = largest.maximum(torch.nn.functional.max_pool1d(p, 127, 1, 63))
    rounding = on_a_grid(p, largest / (2 * levels)) + 2.0**-11 * p
    # The weights that round to 0 all err the same way, so their errors add up.
    return attention.out_bound(spread + rounding**2 @ values**2) + drift + (rounding @ values).abs()


def paged_bounds(call, key_count=None):
    """Bounds paged_attention's out and lse. An int8 query has to be in online mode."""
    query, key_dtype, value_dtype = call["query"], call["key_cache"].dtype, call["value_cache"].dtype
    dtype = query.dtype if query.is_floating_point() else torch.float32
    out = torch.zeros(result_shape(call), dtype=torch.float64)
    lse = torch.zeros(out.shape[:2], dtype=torch.float64)
    for head in kv_heads_of(call):
        extra = 0.0
        if key_dtype in CODE_RANGES:
            scale, zero = quantization_of(call, "key", *head.location)
            per_page = getattr(call.get("key_scale"), "ndim", 0) == 5
            extra = code_dot_spread(head.query, head.keys, scale, zero, dtype, key_dtype not in FP8, per_page)
        attention = Attention(
            *(ONE_HEAD, dtype, head.query, [head.keys], [head.values]),
            scale=call.get("scale", query.shape[-1] ** -0.5) * head.sequence_scale,
            softcap=call.get("softcap"),
            slot_bias=head.slot_bias,
            biases=(head.alibi, head.mask),
            sinks=head.sinks,
            key_count=key_count,
            code_dot_spread=extra,
        )
        lse[head.index] = attention.lse_bound()
        if value_dtype in CODE_RANGES:
            levels = None if value_dtype in FP8 else {torch.int8: 127, torch.bfloat16: 32639}.get(query.dtype)
            out[head.index] = code_out_bound(
                attention, *quantization_of(call, "value", *head.location), levels
            )
        else:
            out[head.index] = attention.out_bound()
    return out, lse


def sparse_bounds(call):
    """A key that is listed n times is rounded alike each time, so it counts as one whose mask is ln n."""
    indices = call["indices"].long()
    times = torch.zeros(*indices.shape[:2], max([1, *call["context_lens"].flatten().tolist()]))
    times.scatter_add_(2, indices.clamp(min=0), (indices >= 0).float())
    mask = times.log().repeat_interleave(call["query"].shape[1] // indices.shape[1], 1)
    return paged_bounds(call | {"mask": mask, "causal": False}, indices.shape[2])


def dense_bounds(call, grad_out, grad_lse=None, *, out_is_rounded=False):
    """Bounds attention's results and its operands' gradients, by name."""
    (heads, size), kv_heads = call["query"].shape[-2:], call["key"].shape[-2]
    grad_lse = torch.zeros(grad_out.shape[:-1]) if grad_lse is None else grad_lse
    sinks = call.get("sinks", torch.full((heads,), -math.inf)).double()
    mask_shape = call["mask"].shape if "mask" in call else ()

    def grouped(x):
        """[B, Hq, Lq, X] as [B, Hkv, group, Lq, X]."""
        return x.double().unflatten(1, (kv_heads, heads // kv_heads))

    def ungrouped(x):
        return x.flatten(1, 2)

    parts = {name: [] for name in ("out", "lse", "query", "key", "value")}
    sink_sums = torch.zeros(4, heads, 1, 1, dtype=torch.float64)
    mask_sums = torch.zeros(4, *(1,) * (4 - len(mask_shape)), *mask_shape, dtype=torch.float64)
    for batch in batches_of(call):
        query, *upstream = (
            grouped(x[batch.rows].transpose(1, 2)) for x in (call["query"], grad_out, grad_lse[..., None])
        )
        attention = Attention(
            *(
                Axes("bhgi", ("bjh",)),
                call["query"].dtype,
                query,
                [batch.key.double()],
                [batch.value.double()],
            ),
            scale=call.get("scale", size**-0.5),
            softcap=call.get("softcap"),
            biases=(grouped(batch.alibi),) * ("alibi_slopes" in call) + (grouped(batch.mask),),
            sinks=sinks.reshape(kv_heads, -1, 1, 1),
            gains=grouped(batch.gains) if call.get("dropout") else 1.0,
        )
        dq, (dk,), (dv,), for_sinks, for_mask = attention.gradient_bounds(*upstream, out_is_rounded)
        by_row = [ungrouped(x).transpose(1, 2) for x in (attention.out_bound(), attention.lse_bound(), dq)]
        for name, bound in zip(parts, (*by_row, dk, dv), strict=True):
            parts[name].append(bound)
        sink_sums += for_sinks.sums_to((heads, 1, 1), ungrouped)
        if "mask" in call:
            own_sums = mask_sums[(..., *batch.part_of(mask_sums.shape[1:]))]
            own_sums += for_mask.sums_to(own_sums.shape[1:], ungrouped)
    summed = {"sinks": bound_of_sums(sink_sums).flatten(), "mask": bound_of_sums(mask_sums).view(mask_shape)}
    return {name: joined(call, bounds) for name, bounds in parts.items()} | summed


def floyd_bounds(call, grad_out, gains=1.0, *, out_is_rounded=False):
    """Bounds floyd_attention's result and its operands' gradients, by name."""
    query = call["query"]
    attention = Attention(
        *(Axes("bhnm", ("bhnj", "bhjm")), query.dtype, query.double()),
        keys=[call["key1"].double(), call["key2"].double()],
        values=[call["value1"].double(), call["value2"].double()],
        scale=call.get("scale", (2 * query.shape[-1]) ** -0.5),
        softcap=call.get("softcap"),
        biases=(additive(call["mask"]),) if "mask" in call else (),
        gains=gains,
    )
    dq, keys, values, _, for_mask = attention.gradient_bounds(grad_out.double(), 0.0, out_is_rounded)
    names = ("out", "query", "key1", "key2", "value1", "value2")
    bounds = dict(zip(names, (attention.out_bound(), dq, *keys, *values), strict=True))
    return bounds | ({"mask": bound_of_sums(for_mask.sums_to(call["mask"].shape))} if "mask" in call else {})


def merge_bounds(call, grad_out, grad_lse):
    """Bounds merge_attention's results and its operands' gradients, by name, in the worst case."""
    lses = torch.stack([call["lse_a"], call["lse_b"]]).double()
    below = (lses - lses.amax(0)).nan_to_num(-math.inf)
    shares = below.softmax(0).nan_to_num() * ~lses.isneginf()
    sides = torch.stack([call["out_a"].double(), call["out_b"].double()]).where(shares[..., None] > 0, 0)
    # exp rounds its argument three times. Its own error, the sum's, the quotient's and the product's take 8.
    errors = U * shares * (8 - 3 * below.clamp(min=-200))
    # PyTorch sums a dot product in blocks and lanes, so a term meets some log2(D) + 8 roundings.
    apart = (grad_out * (sides[0] - sides[1])).abs().sum(-1)
    depth = math.log2(max(sides.shape[-1], 1)) + 8
    via_out = ((errors * shares.flip(0)).sum(0) + U * depth * shares.prod(0)) * apart
    # The fp64 reference subtracts two such dot products where one side has all the weight.
    via_out += 2.0**-50 * (grad_out * sides).abs().sum((0, -1))
    bounds = {"out": (errors[..., None] * sides.abs()).sum(0), "lse": errors.sum(0)}
    for side, error in zip("ab", errors, strict=True):
        bounds[f"out_{side}"] = error[..., None] * grad_out.abs()
        bounds[f"lse_{side}"] = error * grad_lse.abs() + via_out
    return bounds


def rope_bound(magnitudes):
    """A rotation rounds two products and their sum. It takes the sum of the products' magnitudes."""
    return 2 * U * magnitudes


def mean_bound(magnitudes):
    """A mean's terms meet 8 plain additions, 2 U in the compensated sum of those, and a division."""
    return 11 * U * magnitudes


def code_bound(quotients, unrounded):
    """How far x / scale + zero may be from its fp32 value, and so from a tie that goes either way."""
    return U * (quotients.abs() + unrounded.abs())
