"""CANN's shapes and plans, from descriptions alone."""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from attnkit.ascend._contracts import AscendError, cann_call, integer, shapes_of

PLATFORMS: Mapping[str, Mapping[str, int]] = MappingProxyType(
    {
        "910B": {"vector_cores": 48, "cube_cores": 24, "ub_bytes": 196608},
        "950": {"vector_cores": 64, "cube_cores": 32, "ub_bytes": 253952},
    }
)


def infer_shape(
    op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None
) -> dict[str, list[int]]:
    """Each output's shape, for a CANN operator's inputs by name: tensors, descriptions or None."""
    return shapes_of(cann_call(op, inputs, attrs or {}))


def tiling(
    op: str,
    platform: str | Mapping[str, int],
    inputs: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """CANN's plan for a call.

    Args:
        op: rope_quant_kvcache, ring_attention_update, lightning_indexer or fused_floyd_attention_grad.
        platform: a name in ``PLATFORMS``, or a mapping like those, which gets the 950's plans.

    Returns:
        ``tiling_key`` (None where CANN sets none), ``block_count``, ``workspace`` and ``fields``; each core's
        ``work`` in ``work_unit``; the ``requests`` that CANN makes of its library's own planners; and
        ``inferred``, which lists the keys that CANN's source does not state.
    """
    chip = PLATFORMS.get(platform) if isinstance(platform, str) else platform
    names = PLATFORMS["910B"].keys()
    if not isinstance(chip, Mapping) or not names <= chip.keys():
        raise AscendError(
            f"platform is {platform!r}, but needs to be {' or '.join(PLATFORMS)}, "
            f"or to give {', '.join(names)}"
        )
    vector_cores, cube_cores, ub_bytes = (integer(name, chip[name]) for name in names)
    plan = cann_call(op, inputs, attrs or {}).tiling(vector_cores, cube_cores, ub_bytes, platform == "910B")
    fields: dict[str, Any] = {}
    for path, value in plan["fields"]:
        *groups, name = path.split(".")
        functools.reduce(lambda outer, group: outer.setdefault(group, {}), groups, fields)[name] = value
    return plan | {"requests": fields.pop("requests", {}), "fields": fields}
