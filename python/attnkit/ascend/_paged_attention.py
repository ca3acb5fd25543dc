"""ATB's PagedAttentionOperation."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import attnkit
from attnkit import _core
from attnkit._arrays import AnyArray, cast, dtype_named, empty, indices, is_array, library_of
from attnkit.ascend import _layouts, _masks
from attnkit.ascend._contracts import (
    NZ_PROFILES,
    AscendError,
    describe,
    integer,
    profile_number,
    refuse_descriptions,
    with_ascend_errors,
)
from attnkit.ascend._int8_rounding import attend_in_tiles
from attnkit.ascend._sequences import require_triangle

_NAME = "PagedAttentionOperation"
_DEQUANT = 1
_HOST_INPUTS = ("contextLens", "batchRunStatus", "qSeqLens")
_NZ_INPUTS = ("keyCache", "valueCache", "mask")

Described = list[_core.Description]


@dataclasses.dataclass(frozen=True)
class _Param:
    """The fields of ATB's PagedAttentionParam, in the order of the struct in C++."""

    headNum: int = 0
    qkScale: float = 1.0
    kvHeadNum: int = 0
    maskType: int = 0
    batchRunStatusEnable: bool = False
    quantType: int = 0
    outDataType: int = -1
    hasQuantOffset: bool = False
    compressType: int = 0
    calcType: int = 0
    scaleType: int = 0
    inputLayout: int = 0
    mlaVHeadSize: int = 0
    rsv: Sequence[int] = ()
    qScale: float = 0.0

    def for_rules(self) -> _core.PagedAttentionParam:
        for name, scale in ("qkScale", self.qkScale), ("qScale", self.qScale):
            if not isinstance(scale, numbers.Real):
                raise TypeError(f"{name} has type {type(scale).__name__}, but needs to be a number")
            if isinstance(scale, int):
                integer(name, scale)
        fields = {
            field.name: integer(field.name, value, 32) if field.type is int else value
            for field, value in zip(dataclasses.fields(self), vars(self).values(), strict=True)
        }
        if self.mlaVHeadSize < 0:
            raise AscendError(f"{_NAME}: mlaVHeadSize is {self.mlaVHeadSize}, but needs to be at least 0")
        fields |= {name: bool(fields[name]) for name in ("batchRunStatusEnable", "hasQuantOffset")}
        fields |= {"qkScale": float(self.qkScale), "qScale": float(self.qScale), "rsv": [int(any(self.rsv))]}
        return _core.PagedAttentionParam(*fields.values())


def _dequantisation(tensors: dict[str, AnyArray], kv_heads: int) -> dict[str, AnyArray]:
    options = {}
    for side in "key", "value":
        scale, offset = tensors[f"{side[0]}Descale"], tensors.get(f"{side[0]}Offset")
        library = library_of(scale)
        if scale.dtype == library.int64:  # holds the bits of an fp32
            scale = cast(scale, library.int32).view(library.float32)
        options[f"{side}_scale"] = scale.reshape(kv_heads, -1)
        if offset is not None:
            options[f"{side}_zero"] = -cast(offset, library.float32).reshape(kv_heads, -1)
    return options


def _without_zero_scales(options: dict[str, Any]) -> AnyArray:
    """Our kernel refuses a scale of 0, so a tiny one takes its place. Returns where the values' were 0."""
    is_zero = None
    for name in "key_scale", "value_scale":
        scale, is_zero = options[name], None
        if is_array(scale) and not scale.all():
            is_zero = scale == 0
            options[name] = library_of(scale).where(is_zero, 2.0**-80, cast(scale, library_of(scale).float32))
    return is_zero


def _all_int8(tensors: dict[str, AnyArray]) -> dict[str, Any]:
    value_scale, factor = tensors["vDescale"], tensors.get("pScale")
    if factor is not None:
        # The kernel divides by the factor, so 0.25 replaces smaller ones. All round every probability to 0.
        factor = library_of(factor).where((factor >= 0) & (factor < 0.25), 0.25, factor)
        value_scale = value_scale * factor  # our kernel divides by it again, and ATB does not
    scales = {"query_scale": tensors["kDescale"], "key_scale": 1.0, "value_scale": value_scale[:, None]}
    return scales | {"probability_scale": factor}


class PagedAttentionOperation:
    """Takes ``PagedAttentionParam``'s fields by ATB's names, with its enums' values.

    ``op(*inputs)`` does ``infer_shape``, ``setup`` and ``execute`` in one. The first two also take
    descriptions, such as ``{"shape": [4, 32, 128], "dtype": "float16", "format": "nd"}``, and then skip the
    rules that need values.
    """

    def __init__(self, profile: str = "910B", **param: Any) -> None:
        if unknown := param.keys() - _Param.__annotations__.keys():
            raise TypeError(f"{_NAME}: {min(unknown)} is not one of {', '.join(_Param.__annotations__)}")
        self._param = _Param(**param)
        self._rules = _core.PagedAttentionOperation(self._param.for_rules(), profile_number(profile))
        self._rounds_as_chip = profile != "any" and self._param.quantType > _DEQUANT
        self._nz = profile in NZ_PROFILES
        self._names = self._rules.input_names()
        self._readings = [(n, self._nz and n in _NZ_INPUTS, n in _HOST_INPUTS) for n in self._names]
        self._set_up_for: Described = []

    @property
    def input_names(self) -> list[str]:
        """The inputs that these parameters call for, in order."""
        return list(self._names)

    def infer_shape(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        output = self._rules.infer_shape(self._describe(inputs))
        return [{"shape": output.shape, "dtype": output.dtype, "format": "nd"}]

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        """Returns the workspace's bytes, which are 0: the kernels keep their own."""
        self._set_up_for = []
        self._set_up_for = self._check(inputs, outputs)
        return 0

    def execute(self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], workspace: Any = None) -> None:
        """Needs a ``setup`` with these shapes, dtypes and lengths."""
        described = self._check(inputs, outputs)
        if not self._set_up_for or any(
            (then.shape, then.dtype) != (now.shape, now.dtype) or then.values not in (None, now.values)
            for then, now in zip(self._set_up_for, described, strict=True)
        ):
            raise AscendError(
                f"{_NAME}: execute needs a setup with these shapes, dtypes and lengths (rule X16)", rule="X16"
            )
        self._run(inputs, described, outputs[0])

    def __call__(self, *inputs: AnyArray, out: AnyArray = None) -> AnyArray:
        """Rows of the output that belong to no active sequence are 0, or in ``out`` left as they were."""
        described = self._describe(inputs)
        is_new = out is None
        if is_new:
            output = self._rules.infer_shape(described)
            refuse_descriptions(_NAME, inputs)
            self._rules.setup(described, [output])
            out = empty(inputs[0], output.shape, dtype_named(inputs[0], output.dtype))
        else:
            self._rules.setup(described, [describe("output", out)])
        rows = self._run(inputs, described, out)
        if is_new and rows < out.shape[0]:
            out[rows:] = 0
        return out

    def _describe(self, inputs: Sequence[Any]) -> Described:
        if len(inputs) != len(self._readings):
            return [describe("an input", x) for x in inputs]  # for the rules to refuse
        return [describe(n, x, nz, host) for (n, nz, host), x in zip(self._readings, inputs, strict=True)]

    def _check(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Described:
        described = self._describe(inputs), [describe("output", x) for x in outputs]
        self._rules.setup(*described)
        return described[0] + described[1]

    def _view(self, cache: AnyArray, kv_heads: int) -> AnyArray:
        if self._nz:
            return _layouts.from_nz(cache, kv_heads)
        return cache.swapaxes(1, 2) if self._param.inputLayout else cache

    @with_ascend_errors
    def _run(self, inputs: Sequence[AnyArray], described: Described, out: AnyArray) -> int:
        """Returns the rows written."""
        refuse_descriptions(_NAME, (*inputs, out))
        p, tensors = self._param, dict(zip(self._names, inputs, strict=True))
        kv_heads = p.kvHeadNum or p.headNum
        query, tables, context_lens = tensors["query"], tensors["blockTables"], tensors["contextLens"]
        keys = self._view(tensors["keyCache"], kv_heads)
        values = (
            keys[..., : p.mlaVHeadSize] if p.mlaVHeadSize else self._view(tensors["valueCache"], kv_heads)
        )
        lengths: Any = described[self._names.index("contextLens")].values
        if tables.shape[0] > len(lengths):
            tables = tables[: len(lengths)]
        if p.compressType:
            shape = (len(lengths) // kv_heads, kv_heads)
            tables, context_lens = tables.reshape(*shape, tables.shape[1]), context_lens.reshape(shape)

        options: dict[str, Any] = {}
        counts = [1] * context_lens.shape[0]
        if p.calcType:
            counts, options["query_lens"] = tensors["qSeqLens"].tolist(), tensors["qSeqLens"]
        if not self._nz and 0 in lengths:  # an inactive sequence has no rows
            counts = [count if length else 0 for count, length in zip(counts, lengths, strict=True)]
            options["query_lens"] = indices(query, counts)
        rows = sum(counts)
        if rows < query.shape[0]:
            query, out = query[:rows], out[:rows]

        scale = p.qkScale * (p.qScale or 1)
        is_causal = p.maskType in (_masks.MASK_FREE, _masks.NORM_COMPRESS)
        if is_causal:
            mask = tensors["mask"]
            is_nz = mask.shape[-1] == 16
            square = mask[0].swapaxes(0, 1).reshape(mask.shape[2], -1) if is_nz else mask
            require_triangle(_NAME, "mask", square, square.shape[-1])
        elif p.maskType and rows:
            mask, batch = tensors["mask"], _masks.Batch(p.headNum, counts, lengths, rows)
            # Other features change the scores or the mask's meaning, and are for decode.
            is_plain = not (self._nz or p.mlaVHeadSize or p.quantType or p.compressType or p.scaleType)
            is_causal = (
                is_plain
                and p.maskType == _masks.SPEC
                and _masks.is_only_causal(
                    mask, batch, lambda: abs(scale) * _masks.score_bound(query, keys, tables, lengths)
                )
            )
        if p.maskType and rows and not is_causal:
            options["mask"] = (_masks.from_nz if self._nz else _masks.from_nd)(mask, p.maskType, batch)
            if p.mlaVHeadSize and p.calcType and p.maskType == _masks.SPEC and "bfloat16" in str(mask.dtype):
                options["mask"] = options["mask"] * -3e38  # in this case alone, ATB's mask has 1 for hidden
        is_zero = None
        if p.quantType:
            options |= _dequantisation(tensors, kv_heads) if p.quantType == _DEQUANT else _all_int8(tensors)
            is_zero = _without_zero_scales(options)
        options |= {"block_tables": tables, "context_lens": context_lens, "out": out}
        options |= {"scale": scale, "causal": is_causal}
        options |= {"sequence_scale": tensors.get("logN"), "slot_bias": tensors.get("razorOffset")}
        if self._rounds_as_chip and rows:
            attnkit.plan(attnkit.paged_attention, query, keys, values, **options)  # for its checks
            attend_in_tiles(query, keys, values, lengths, tensors | options)
        else:
            attnkit.paged_attention(query, keys, values, **options)
        if is_zero is not None:
            by_head = is_zero[indices(query, range(p.headNum)) // (p.headNum // len(is_zero))]
            out[:, library_of(out).broadcast_to(by_head, out.shape[1:])] = 0
        return rows
