"""ATB's ReshapeAndCacheOperation, which fills the caches that PagedAttentionOperation reads."""

from collections.abc import Sequence
from typing import Any

import attnkit
from attnkit import _core
from attnkit._arrays import AnyArray
from attnkit.ascend import _layouts
from attnkit.ascend._contracts import (
    NZ_PROFILES,
    describe,
    integer,
    profile_number,
    refuse_descriptions,
    with_ascend_errors,
)

BYPASS, NZ = 1, 2


class ReshapeAndCacheOperation:
    """``op(*inputs)`` writes the caches among its inputs in place, and returns them."""

    def __init__(self, profile: str = "910B", *, compressType: int = 0, kvCacheCfg: int = 0) -> None:
        param = integer("compressType", compressType, 32), integer("kvCacheCfg", kvCacheCfg, 32)
        self._rules = _core.ReshapeAndCacheOperation(*param, profile_number(profile))
        self._nz = profile in NZ_PROFILES or kvCacheCfg == NZ
        self._names = self._rules.input_names()
        self._caches = slice(1, 2) if kvCacheCfg == BYPASS else slice(2, 4)

    @property
    def input_names(self) -> list[str]:
        """The inputs that these parameters call for, in order."""
        return list(self._names)

    def infer_shape(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        layout = "fractal_nz" if self._nz else "nd"
        return [
            {"shape": x.shape, "dtype": x.dtype, "format": layout} for x in self._check(inputs)[self._caches]
        ]

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> int:
        """The outputs are the caches among the inputs, and are not read. Returns 0 bytes of workspace."""
        self._check(inputs)
        return 0

    def execute(
        self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray] = (), workspace: Any = None
    ) -> None:
        self(*inputs)

    @with_ascend_errors
    def __call__(self, *inputs: AnyArray) -> tuple[AnyArray, ...]:
        self._check(inputs)
        refuse_descriptions("ReshapeAndCacheOperation", inputs)
        tensors = dict(zip(self._names, inputs, strict=True))
        key, caches = tensors["key"], inputs[self._caches]
        heads = key.shape[1]
        views = [_layouts.from_nz(cache, heads) for cache in caches] if self._nz else caches
        write = {
            "key": key,
            "value": tensors.get("value"),
            "key_cache": views[0],
            "value_cache": views[1] if len(views) > 1 else None,
        }
        if "wins" not in tensors:
            attnkit.write_kv_cache(**write, slots=tensors["slotMapping"])
            return caches
        shape = (len(tensors["seqLen"]), heads)
        first_slots, windows = tensors["slotMapping"].reshape(shape), tensors["wins"].reshape(shape)
        starts = tensors["offsetIndex"].reshape(shape) if "offsetIndex" in tensors else None
        attnkit.compress_kv_cache(
            **write,
            first_slots=first_slots,
            sequence_lens=tensors["seqLen"],
            windows=windows,
            merge_starts=starts,
        )
        return caches

    def _check(self, inputs: Sequence[Any]) -> list[_core.Description]:
        names = self._names if len(inputs) == len(self._names) else ["an input"] * len(inputs)
        described = [describe(name, x) for name, x in zip(names, inputs, strict=True)]
        self._rules.setup(described)
        return described
