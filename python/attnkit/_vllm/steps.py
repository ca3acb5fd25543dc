"""One step of vLLM's engine as our operators take it. All the like layers share it, and its plans."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder

import attnkit
from attnkit._ops.functions import CHOOSERS


def call_kernel(operator: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Returns the arrays that the operator allocates.

    It skips PyTorch's dispatcher, which costs as much as a short decode. Nothing traces or differentiates the
    inside of vLLM's own operators, where this runs.
    """
    form, arguments = CHOOSERS[operator](*arrays, **options)
    return form.call_untracked(arguments)


class Run:
    """Consecutive requests that one call of an operator serves."""

    def __init__(self, step: "Step", requests: slice) -> None:
        self.tokens = slice(step.starts[requests.start], step.starts[requests.stop])
        self.causal: bool = step.causal[requests.start]
        self.spans = step.spans.get(requests.start, ())
        self.tables = {
            "block_tables": step.block_table[requests],
            "context_lens": step.seq_lens[requests],
            "query_lens": step.query_lens[requests],
        }
        self.may_share_prefixes = step.caches_prefixes and requests.stop - requests.start > 1
        self._plans: dict[Hashable, attnkit.Plan] = {}
        self._masks: dict[Hashable, torch.Tensor] = {}

    def call(
        self, operator: Callable[..., Any], kind: Hashable, *arrays: torch.Tensor, **options: Any
    ) -> Any:
        """Calls ``operator`` on these requests. Calls of one ``kind`` differ only in their arrays' values."""
        plan = self._plans.get(kind)
        if plan is None:
            plan = self._plans[kind] = attnkit.plan(operator, *arrays, **self.tables, **options)
        return call_kernel(operator, *arrays, **self.tables, **options, plan=plan)

    def visibility(self, window: int | None, window_cuts_spans: bool = False) -> dict[str, Any]:
        """The options that say which keys a token sees."""
        if not self.spans:
            return visibility(self.causal, window)
        if (window, window_cuts_spans) not in self._masks:
            self._masks[window, window_cuts_spans] = self._span_mask(window, window_cuts_spans)
        return {"causal": False, "mask": self._masks[window, window_cuts_spans]}

    def _span_mask(self, window: int | None, window_cuts_spans: bool) -> torch.Tensor:
        keys = torch.arange(int(self.tables["context_lens"]))
        queries = keys[self.tokens.start - self.tokens.stop :, None, None]
        in_window = keys > queries - (window or len(keys))
        mask = in_window & (keys <= queries)
        for first, last in self.spans:
            mask |= (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
        return mask & in_window if window_cuts_spans else mask


def visibility(causal: bool, window: int | None) -> dict[str, Any]:
    """Without causality, vLLM's window reaches as far ahead as behind."""
    return {"causal": causal, "window": window, "lookahead": None if causal or window is None else window - 1}


class Step:
    """vLLM calls this attention metadata. Its layers and models read the attributes that have its names."""

    def __init__(self, common: Any, caches_prefixes: bool) -> None:
        count = common.num_reqs
        self.query_start_loc: torch.Tensor = common.query_start_loc[: count + 1]
        self.seq_lens: torch.Tensor = common.seq_lens[:count]
        self.block_table: torch.Tensor = common.block_table_tensor
        self.slot_mapping: torch.Tensor = common.slot_mapping
        self.max_query_len: int = common.max_query_len
        self.max_seq_len: int = common.max_seq_len
        self.starts: list[int] = self.query_start_loc.tolist()
        self.num_actual_tokens = self.starts[-1]
        self.query_lens = self.query_start_loc.diff()
        self.caches_prefixes = caches_prefixes
        is_per_request = isinstance(common.causal, torch.Tensor)
        self.causal = common.causal[:count].bool().tolist() if is_per_request else [common.causal] * count
        # The tokens of a span, such as an image's, all see each other. Its bounds are inclusive.
        self.spans: dict[int, Sequence[tuple[int, int]]] = {}
        for request, spans in (common.mm_req_doc_ranges or {}).items():
            cached = int(self.seq_lens[request] - self.query_lens[request])
            if self.causal[request] and any(last >= cached and first < last for first, last in spans):
                self.spans[request] = [(first, last) for first, last in spans if first < last]

    @functools.cached_property
    def runs(self) -> list[Run]:
        return self.runs_of(len(self.causal))

    def runs_of(self, count: int) -> list[Run]:
        """Cuts the first ``count`` requests where causality changes, and around each one with spans."""
        causal, spans = self.causal, self.spans
        cuts = [i for i in range(1, count) if causal[i] != causal[i - 1] or i in spans or i - 1 in spans]
        pairs = itertools.pairwise([0, *cuts, count])
        return [Run(self, slice(a, b)) for a, b in pairs if self.starts[a] < self.starts[b]]


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._caches_prefixes = bool(vllm_config.cache_config.enable_prefix_caching)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        return Step(common_attn_metadata, self._caches_prefixes)


def rows(array: torch.Tensor, tokens: slice) -> torch.Tensor:
    """``array[tokens]``, without the cost of a view in the usual case that it is the whole."""
    return array if tokens.stop - tokens.start == array.shape[0] else array[tokens]
