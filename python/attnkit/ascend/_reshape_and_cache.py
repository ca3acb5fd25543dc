"""ATB's ReshapeAndCacheOperation, which fills the caches that PagedAttentionOperation reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import attnkit
from attnkit import _core
from attnkit._arrays import AnyArray
from attnkit.ascend import _layouts
from attnkit.ascend._contracts import (
    NZ_PROFILES,
    AscendError,
    describe,
    integer,
    profile_number,
    refuse_descriptions,
    refuse_or_warn,
    with_ascend_errors,
)

BYPASS, NZ = 1, 2


class ReshapeAndCacheOperation:
    """``op(*inputs)`` writes the caches among its inputs in place, and returns them."""

    def __init__(
        self, profile: str = "910B", *, compressType: int = 0, kvCacheCfg: int = 0, rsv: Sequence[int] = ()
    ) -> None:
        if any(rsv):
            raise AscendError("ReshapeAndCacheOperation: an rsv byte is not 0 (rule C1)", rule="C1")
        compression, layout = integer("compressType", compressType, 32), integer("kvCacheCfg", kvCacheCfg, 32)
        self._rules = _core.ReshapeAndCacheOperation(compression, layout, profile_number(profile))
        self._nz = profile in NZ_PROFILES or layout == NZ
        self._names = self._rules.input_names()
        self._caches = slice(1, 2) if layout == BYPASS else slice(2, 4)

    @property
    def input_names(self) -> list[str]:
        """The inputs that these parameters call for, in order."""
        return list(self._names)

    def infer_shape(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        layout = "fractal_nz" if self._nz else "nd"
        caches = self._check(inputs)[self._caches]
        return [{"shape": x.shape, "dtype": x.dtype, "format": layout} for x in caches]

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> int:
        """Any outputs have to be like the caches among the inputs. Returns 0 bytes of workspace."""
        self._check(inputs, outputs)
        return 0

    def execute(
        self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray] = (), workspace: Any = None
    ) -> None:
        self._write(inputs, outputs)

    def __call__(self, *inputs: AnyArray) -> tuple[AnyArray, ...]:
        return self._write(inputs, ())

    @with_ascend_errors
    def _write(self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
        self._check(inputs, outputs)
        refuse_descriptions("ReshapeAndCacheOperation", inputs)
        tensors = dict(zip(self._names, inputs, strict=True))
        key, caches = tensors["key"], tuple(inputs[self._caches])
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

    def _check(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> list[_core.Description]:
        names = self._names if len(inputs) == len(self._names) else ["an input"] * len(inputs)
        described = [self._described(name, x) for name, x in zip(names, inputs, strict=True)]
        caches = [self._described("outputCache", x) for x in outputs] or described[self._caches]
        try:
            self._rules.setup(described, caches)
        except AscendError as error:
            refuse_or_warn(error, lambda: self._rules.setup_leniently(described))
        return described

    def _described(self, name: str, x: Any) -> _core.Description:
        """A cache has this operation's format, unless it is a description that names another."""
        is_nz = self._nz and name.endswith("Cache")
        return describe(name, {"format": "fractal_nz", **x} if is_nz and isinstance(x, Mapping) else x, is_nz)
