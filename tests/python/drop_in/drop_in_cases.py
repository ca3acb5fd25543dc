"""Judges a call of either interface by the plain formula in fp64, which shares no code with attnkit."""

import dataclasses
import math

import torch
from error_bounds import Attention, Axes, U, assert_within, bound_of_sums
from recorder import Recorder
from training_cases import upstream_gradients


@dataclasses.dataclass
class Plain:
    """A call with nothing broadcast, grouped or packed. Its tensors only copy or repeat the call's own."""

    query: torch.Tensor  # [B, H, L, D], as are the next two
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor  # [B, H, Lq, Lk]; -inf hides
    scale: float
    softcap: float | None = None
    gains: torch.Tensor | float = 1.0  # dropout's

    def scores(self):
        scores = self.query @ self.key.mT * self.scale
        return (self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores) + self.bias

    def weights(self):
        scores = self.scores()
        blind = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(blind, 0).softmax(-1) * ~blind

    def out(self):
        return (self.weights() * self.gains) @ self.value

    def roundings(self, dtype):
        query, key, value, bias = (x.detach() for x in (self.query, self.key, self.value, self.bias))
        options = {"scale": self.scale, "softcap": self.softcap, "gains": self.gains}
        return Attention(Axes("bhi", ("bhj",)), dtype, query, [key], [value], biases=(bias,), **options)


def assert_matches(out, leaves, make_plain, pick, label):
    """Holds each element of `out`, and of its gradients for `leaves`, to its own bound.

    `make_plain` takes the leaves in fp64, and `pick` turns a plain result [B, H, Lq, Dv] into the call's.
    """
    doubles = [x.detach().double().requires_grad_() for x in leaves]
    plain = make_plain(*doubles)
    plain_out, roundings = plain.out(), plain.roundings(out.dtype)
    exact = pick(plain_out)
    assert_within(out.detach(), exact.detach(), pick(roundings.out_bound()), f"{label}, out")
    if not leaves:
        return
    (upstream,) = upstream_gradients([out])
    parts = [x for x in (plain.query, plain.key, plain.value, plain.bias) if x.requires_grad]
    grad_out, *found = torch.autograd.grad(
        exact, [plain_out, *parts, *doubles], upstream.double(), retain_graph=True
    )
    dq, (dk,), (dv,), _, for_bias = roundings.gradient_bounds(grad_out)
    bounds = dq, dk, dv, bound_of_sums(for_bias.sums_to(plain.bias.shape))
    # A repeated entry's gradient is a sum in fp32, which is rounded for the kernel, the heads and the batch.
    terms = max(part.numel() for part in parts) / max(1, min(x.numel() for x in leaves))
    summing = 1.5 * torch.finfo(out.dtype).eps + terms * U
    tiny = torch.finfo(out.dtype).tiny * torch.finfo(out.dtype).eps
    of_parts = [b + summing * g.abs() + tiny for _, b, g in zip(parts, bounds, found, strict=False)]
    each = zip(
        torch.autograd.grad(out, leaves, upstream),
        found[len(parts) :],
        torch.autograd.grad(parts, doubles, of_parts),
        strict=True,
    )
    for index, (gradient, exact_gradient, bound) in enumerate(each):
        assert_within(gradient, exact_gradient, bound, f"{label}, gradient {index}")


def assert_drops_its_share(kept, chance, label):
    """Six standard deviations of the count."""
    count = kept.numel()
    assert abs(count - kept.sum() - chance * count) <= 6 * math.sqrt(count * chance * (1 - chance)) + 1, label


def attnkit_calls(function, *arguments, **options):
    """The function's result, and the names of attnkit's operators that it called."""
    with Recorder() as recorder:
        result = function(*arguments, **options)
    return result, [op._schema.name.removeprefix("attnkit::") for op, *_ in recorder.calls]


def draw_flash_options(draw, batch, heads):
    window = [draw.choice((-1, 0, 2, draw.randint(0, 60))) for _ in range(2)]
    options = {
        "causal": True,
        "softmax_scale": draw.choice((0.05, 0.4)),
        "window_size": draw.choice((tuple, list, torch.tensor))(window),
        "softcap": draw.choice((-1.0, 1.5, 20.0)),
        "alibi_slopes": torch.rand(draw.choice([(heads,), (batch, heads)])) * 0.3,
    }
    return {name: x for name, x in options.items() if draw.sometimes(0.4)}


def flash_bias(queries, keys, heads, options):
    """ALiBi and the windows [B, H, Lq, Lk], for sequences of these lengths that are padded on the right."""
    i, j = torch.arange(max(queries))[:, None], torch.arange(max(keys))
    queries, keys = (torch.tensor(x).view(-1, 1, 1, 1) for x in (queries, keys))
    ahead = j - (i + keys - queries)
    left, right = (int(x) if x >= 0 else math.inf for x in options.get("window_size", (-1, -1)))
    visible = (
        (i < queries) & (j < keys) & (-left <= ahead) & (ahead <= (0 if options.get("causal") else right))
    )
    slopes = options.get("alibi_slopes", torch.zeros(heads)).double()
    return (-slopes[..., None, None] * ahead.abs()).masked_fill(~visible, -math.inf)


def assert_lse_matches(lse, plain, dtype, pick, label):
    """`pick` takes [B, H, Lq], and the entry of any padding."""
    exact = plain.scores().detach().logsumexp(-1).nan_to_num(neginf=math.inf)
    assert lse.dtype == torch.float32
    assert lse.is_contiguous()
    assert_within(lse, pick(exact, math.inf), pick(plain.roundings(dtype).lse_bound(), 0), f"{label}, lse")
