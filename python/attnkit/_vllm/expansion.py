"""MLA's prefill: cached latent rows become each head's keys and values, for dense attention."""

import itertools

import torch
import torch.nn.functional as F

import attnkit
from attnkit._arrays import picked
from attnkit._vllm.caches import CacheViews
from attnkit._vllm.steps import Step

# Short requests go together, so that the projections are read once for all, up to this many keys.
_PACKED_KEYS = 16384
# At DeepSeek's size a key takes 80 KiB once expanded, so the heads take turns in this much memory.
_EXPANDED_BYTES = 256 << 20


class Expansion:
    """Consecutive requests whose keys are expanded together. A sparse request is always alone."""

    def __init__(self, step: Step, requests: slice, is_sparse: bool) -> None:
        self.tokens = slice(step.starts[requests.start], step.starts[requests.stop])
        self._is_sparse = is_sparse
        self._tables, self._lengths = step.block_table[requests], step.seq_lens[requests]
        self._query_starts = step.query_start_loc[requests.start : requests.stop + 1] - self.tokens.start
        self._key_starts = F.pad(self._lengths.cumsum(0), (1, 0))
        self._places: tuple[torch.Tensor, torch.Tensor] | None = None

    def latents(self, cache: CacheViews, scale: torch.Tensor) -> torch.Tensor:
        """The requests' rows [keys, channels], one request after another."""
        if self._places is None:
            request = torch.repeat_interleave(self._lengths)
            position, page_size = torch.arange(len(request)) - self._key_starts[request], cache.rows.shape[1]
            self._places = self._tables[request, position // page_size], position % page_size
        stored: torch.Tensor = picked(cache.rows[:, :, 0], self._places)
        return stored if cache.fp8 is None else stored.float() * scale

    def attend(
        self,
        query: torch.Tensor,
        latents: torch.Tensor,
        *,
        to_keys: torch.Tensor,
        to_values: torch.Tensor,
        scale: float,
        indices: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """``to_keys`` and ``to_values`` are [H, D, rank], and ``indices`` is the whole step's choice."""
        (heads, plain, rank), length = to_keys.shape, len(latents)
        latent, rotated = latents[:, :rank], latents[:, None, rank:]
        mask = None
        if self._is_sparse and indices is not None:
            # Column 0 takes the -1 that fills a short choice.
            chosen = torch.zeros(len(query), length + 1, dtype=torch.bool)
            mask = chosen.scatter_(1, indices[self.tokens].long() + 1, True)[:, 1:]
        head_bytes = length * (plain + query.shape[2] + out.shape[2]) * query.element_size()
        turns = -(-heads // max(1, _EXPANDED_BYTES // head_bytes))
        for first, last in itertools.pairwise(heads * turn // turns for turn in range(turns + 1)):
            keys, values = (
                F.linear(latent, weights[first:last].reshape(-1, rank)).view(length, last - first, -1)
                for weights in (to_keys, to_values)
            )
            out[:, first:last] = attnkit.attention(
                query[:, first:last],
                torch.cat([keys, rotated.expand(-1, last - first, -1)], -1),
                values,
                causal=True,
                scale=scale,
                mask=mask,
                cu_seqlens_q=self._query_starts,
                cu_seqlens_k=self._key_starts,
            )


def expansions_of(step: Step, first: int, top_k: int | None) -> list[Expansion]:
    """Groups the step's requests from ``first`` on."""
    groups: list[tuple[slice, bool]] = []
    keys = 0
    for request, length in enumerate(step.seq_lens[first:].tolist(), first):
        is_sparse = top_k is not None and length > top_k
        if groups and not is_sparse and not groups[-1][1] and keys + length <= _PACKED_KEYS:
            groups[-1], keys = (slice(groups[-1][0].start, request + 1), False), keys + length
        else:
            groups.append((slice(request, request + 1), is_sparse))
            keys = length
    return [Expansion(step, *g) for g in groups if step.starts[g[0].start] < step.starts[g[0].stop]]
