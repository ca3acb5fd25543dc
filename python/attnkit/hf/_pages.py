"""What a cache's lazy keys and values stand for, and attention over it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import attnkit
from attnkit import _core
from attnkit._arrays import values_per_element, with_values_in_keys
from attnkit._ops.step_plans import StepPlans
from attnkit._ops.torch_library import without_gradient
from attnkit.hf._lazy import LazyTensor
from attnkit.hf._visibility import PAST_ANY_SEQUENCE, Visibility

NO_GRADIENT = "attention over a paged cache"
_ROW_TABLES = ("block_tables", "context_lens", "query_lens")


def token_rows(states: torch.Tensor) -> torch.Tensor:
    """From transformers' [B, H, L, D] to [B * L, H, D]."""
    return states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)


def run_planned(
    plans: StepPlans | None, operator: Any, query: torch.Tensor, **arguments: Any
) -> torch.Tensor:
    out: torch.Tensor = (
        operator(query, **arguments) if plans is None else plans.run(operator, query, **arguments)
    )
    return out


@dataclass
class Pages:
    """One layer's KV cache in one step. The step's tokens are written to it, and then attend over it."""

    arrays: dict[str, Any]  # the caches and their scales, by the operators' names
    tables: dict[str, Any]  # block_tables, context_lens and query_lens, and on a GPU max_context_len
    slots: torch.Tensor
    dtype: torch.dtype  # of the keys and values before they are stored
    length: int | None = None  # of the keys that a mask covers; None if the sequences' lengths differ
    stale: int = 0  # tokens before those, which have left the window but still have a page
    table: Any = None  # which the layer takes as its own once the tokens are written
    # Copies the keys and values that the step sees, as [B, Hkv, L, D]. It is told whether the model asks.
    read: Callable[["Pages", bool], tuple[torch.Tensor, torch.Tensor]] | None = None
    earlier: tuple[torch.Tensor, ...] = ()  # stands for earlier tokens, if any of them needed a gradient
    # In a decode step that may do without the dispatcher: the arrays, as the binding has read them.
    direct: object = None
    plans: StepPlans | None = None  # on a GPU
    residuals: dict[str, Any] = field(default_factory=dict)  # what a write of 4-bit keys takes too
    written: tuple[Any, ...] = ()  # the step's keys and values, as [T, Hkv, D] unless it is direct
    is_latent: bool = False  # whether the two parts of MLA's rows were written
    _copies: tuple[torch.Tensor, ...] | None = None

    def as_tensors(
        self, placeholders: tuple[torch.Tensor, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys stand for these pages, and the values for the tokens that were written to them."""
        keys = LazyTensor.make(placeholders[0], self, lambda: self.copies(True)[0])
        return keys, LazyTensor.make(placeholders[1], self.written, lambda: self.copies(True)[1])

    def copies(self, by_model: bool = False) -> tuple[torch.Tensor, ...]:
        if self._copies is None:
            assert self.read is not None
            self._copies = tuple(self.guarded(x) for x in self.read(self, by_model))
        return self._copies

    def guarded(self, result: torch.Tensor) -> torch.Tensor:
        """Pages are written detached, so a backward pass through what is read from them has to raise."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*self.written, *self.earlier)):
            result = without_gradient(NO_GRADIENT, result, (*self.written, *self.earlier))
        return result

    def write(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Takes transformers' layout, [B, Hkv, L, D]. In MLA the two are the latent and the rotated key."""
        if keys.dtype != self.dtype or values.dtype != self.dtype:
            keys, values = keys.to(self.dtype), values.to(self.dtype)
        if self.direct is not None and type(keys) is type(values) is torch.Tensor:
            self.written = keys, values
            return _core.decode_write(self.direct, self.table.held, keys, values)
        if self.arrays["value_cache"] is not None:
            keys, values = self.written = token_rows(keys), token_rows(values)
            attnkit.write_kv_cache(keys, values, slots=self.slots, **self.arrays, **self.residuals)
            return
        self.written = (token_rows(torch.cat([keys, values], -1)),)
        attnkit.write_kv_cache(self.written[0], None, slots=self.slots, **self.arrays, **self.residuals)
        self.arrays, self.is_latent = with_values_in_keys(self.arrays, keys.shape[3]), True

    def rotate_and_write(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
    ) -> torch.Tensor:
        """Takes [B, H, L, D] and the angles [B or 1, L, D], and returns the rotated query."""
        if self.direct is not None and type(query) is type(key) is type(value) is type(cos) is torch.Tensor:
            rotated = torch.empty_like(query), torch.empty_like(key)
            _core.decode_rotate_and_write(self.direct, self.table.held, query, key, value, cos, sin, *rotated)
            return rotated[0]
        batch, _, tokens, _ = query.shape
        cos, sin = (x.expand(batch, tokens, -1).flatten(0, 1) for x in (cos, sin))
        rows = token_rows(value)
        query, key = attnkit.rope_quant_kvcache(
            token_rows(query),
            token_rows(key),
            rows,
            cos,
            sin,
            slots=self.slots,
            **self.arrays,
            **self.residuals,
        )
        self.written = key, rows
        return query.view(batch, tokens, *query.shape[1:]).transpose(1, 2)

    def attend(
        self,
        query: torch.Tensor,
        visibility: Visibility,
        scale: float | None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From queries [B, H, L, D] to results [B, L, H, Dv]."""
        query = query if query.dtype == self.dtype else query.to(self.dtype)
        batch, heads, tokens, _ = query.shape
        window, starts = visibility.window, visibility.shifted_starts
        if starts is not None:
            # A window hides the left padding. Pages before a window are not read, but masked ones are.
            window = PAST_ANY_SEQUENCE + 1 - self.stale
        # Stale tokens have to be hidden, and a window does that unless it is wider than the cache's own.
        hides_stale = not self.stale or (window is not None and window + tokens - 1 <= (self.length or 0))
        needs_no_mask = starts is not None or (visibility.mask is None and hides_stale)
        if self.direct is not None and needs_no_mask and tokens == 1 and type(query) is torch.Tensor:
            values = self.arrays["value_cache"]
            out = query.new_empty(batch, 1, heads, values.shape[3] * values_per_element(values))
            _core.decode_attend(
                self.direct, self.table.held, query, out, scale, softcap, sinks, window, starts
            )
            return out
        rows, options = token_rows(query), {"scale": scale, "softcap": softcap, "sinks": sinks}
        if starts is not None:
            out = self._run(rows, causal=False, window=window, query_positions=starts, **options)
        elif needs_no_mask:
            out = self._run(rows, **visibility.options(), **options)
        else:
            mask = (
                query.new_ones(1, 1, 1, 1, dtype=torch.bool) if visibility.mask is None else visibility.mask
            )
            out = self._attend_masked(rows, mask, **visibility.options(), **options)
        return self.guarded(out).view(batch, tokens, heads, -1)

    def _run(self, query: torch.Tensor, **options: Any) -> torch.Tensor:
        return run_planned(
            self.plans, attnkit.paged_attention, query, **self.arrays, **self.tables, **options
        )

    def _attend_masked(self, query: torch.Tensor, mask: torch.Tensor, **options: Any) -> torch.Tensor:
        if mask.shape[-1] == 1:
            mask = mask.expand(-1, -1, -1, self.length or 1)
        if mask.shape[-1] != self.length:
            raise ValueError(f"hf: the mask covers {mask.shape[-1]} keys, but needs to cover {self.length}")
        if self.stale:
            hidden = False if mask.dtype == torch.bool else -torch.inf
            mask = torch.nn.functional.pad(mask, (self.stale, 0), value=hidden)
        batch = len(self.tables["context_lens"])
        mask = mask.expand(batch, -1, -1, -1)
        if len(query) == batch:
            return self._run(query, mask=token_rows(mask), **options)
        # Each sequence gets its own call, as a mask that broadcasts over its tokens cannot be flattened.
        results = []
        for row, queries in enumerate(query.chunk(batch)):
            tables = {name: self.tables[name][row : row + 1] for name in _ROW_TABLES}
            alone = replace(self, tables=tables, plans=None)
            results.append(alone._run(queries, mask=mask[row].transpose(0, 1), **options))
        return torch.cat(results)


class LongPrompt(Pages):
    """A prompt longer than the window. Only its end is stored, so it attends over its own keys and values."""

    def copies(self, by_model: bool = False) -> tuple[torch.Tensor, ...]:
        return tuple(x.unflatten(0, (-1, self.length)).transpose(1, 2) for x in self.written)

    def _run(self, query: torch.Tensor, **options: Any) -> torch.Tensor:
        keys, values = (x.unflatten(0, (-1, self.length)) for x in self.written)
        out: torch.Tensor = attnkit.paged_attention(query, keys, values, **self.tables, **options)
        return out


def pages_of(key: Any, value: Any) -> Pages | None:
    """The pages, if these are a cache's keys and values as it gave them."""
    if isinstance(key, Pages):
        return key
    if type(key) is not LazyTensor or type(value) is not LazyTensor:
        return None
    pages = key.source
    return pages if isinstance(pages, Pages) and value.source is pages.written else None


def rows_as_pages(batch: int, length: int, device: torch.device) -> dict[str, Any]:
    """The tables for contiguous keys [B, L, Hkv, D], all of which are new."""
    pages, lengths = torch.arange(batch, device=device)[:, None], torch.full((batch,), length, device=device)
    return {"block_tables": pages, "context_lens": lengths, "query_lens": lengths}
