"""OpenVINO's paged attention, which its own transformation makes of a stateful model, and its plain SDPA."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnkit._tools.bench.paged import Call, Form, contiguous, dense_form, query_lens
from attnkit._tools.bench.workload import Shape

# openvino imports its model converter if it can, and that reports the import to Intel. This blocks it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
from openvino import opset13 as ops  # noqa: E402
from openvino._offline_transformations import paged_attention_transformation  # noqa: E402

_TYPES = {torch.float32: ov.Type.f32, torch.float16: ov.Type.f16, torch.bfloat16: ov.Type.bf16}


def _parameter(name: str, shape: list[int], element: Any = ov.Type.f32) -> Any:
    parameter = ops.parameter(shape, element, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _compile(model: Any, dtype: torch.dtype) -> Any:
    core = ov.Core()
    if dtype == torch.bfloat16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise ValueError("it would emulate bf16, tens of times slower")
    # Its pinning of threads would last, and affect the other libraries' times.
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    # It computes on an fp16 cache in fp32.
    settings["INFERENCE_PRECISION_HINT"] = ov.Type.bf16 if dtype == torch.bfloat16 else ov.Type.f32
    return core.compile_model(model, "CPU", settings | {"KV_CACHE_PRECISION": _TYPES[dtype]})


def _request(model: Any, inputs: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    request = model.create_infer_request()
    for name, x in inputs.items():
        tensor = ov.Tensor(model.input(name).get_element_type(), list(x.shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = x.reshape(-1).view(torch.uint8).numpy()
        request.set_tensor(name, tensor)
    return lambda: torch.from_numpy(request.infer(share_outputs=True)[0])


def _stateful_model(s: Shape) -> Any:
    """One layer, in the pattern and with the names that the transformation looks for."""
    ids, mask = (_parameter(name, [-1, -1], ov.Type.i64) for name in ("input_ids", "attention_mask"))
    beams = _parameter("beam_idx", [-1], ov.Type.i32)
    query = _parameter("query", [-1, s.heads, -1, s.head_size])
    shape = [-1, s.kv_heads, -1, s.head_size]
    rows = [_parameter(name, shape) for name in ("key", "value")]
    updates, repeated_heads = [], []
    for new in rows:
        state = f"past_key_values.0.{new.get_friendly_name()}"
        empty = ops.constant(np.zeros((1, s.kv_heads, 0, s.head_size), np.float32))
        past = ops.read_value(empty, state, np.float32, ov.PartialShape(shape))
        sequence = ops.concat([ops.gather(past, beams, 0), new], 2)
        updates.append(ops.assign(sequence, state))
        copies = np.array([1, 1, s.heads // s.kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(sequence, 2), copies, broadcast_spec="BIDIRECTIONAL")
        repeated_heads.append(ops.reshape(repeated, [0, s.heads, -1, s.head_size], True))
    out = ops.scaled_dot_product_attention(query, *repeated_heads, ops.convert(mask, np.float32))
    return ov.Model([ops.result(out)], updates, [ids, mask, beams, query, *rows])


def _paged(dtype: torch.dtype, s: Shape, call: Call) -> Form:
    model = _stateful_model(s)
    paged_attention_transformation(model)
    model.validate_nodes_and_infer_types()
    model = _compile(model, dtype)
    slots = model.input("key_cache.0").get_partial_shape()[2].get_length()
    lengths, counts = call["context_lens"], query_lens(call)
    width, used = -(-s.length // slots), -(-lengths // slots)
    sequences = torch.repeat_interleave(counts)
    positions = torch.arange(len(sequences)) + (lengths - counts.cumsum(0))[sequences]

    def starts(sizes: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()

    inputs = {
        "query": call["query"].float()[:, :, None],
        "input_ids": positions,
        "position_ids": positions,
        "max_context_len": lengths.max(),
        "past_lens": (lengths - counts).int(),
        "subsequence_begins": starts(counts),
        "block_indices_begins": starts(used),
        "block_indices": torch.arange(s.batch * width)
        .view(-1, width)[torch.arange(width) < used[:, None]]
        .int(),
    }
    for name in "key", "value":
        cache = contiguous(call, f"{name}_cache")
        inputs[name] = cache[sequences, :, positions].float()[:, :, None]
        cache = torch.nn.functional.pad(cache.to(dtype), (0, 0, 0, width * slots - s.length))
        inputs[f"{name}_cache.0"] = cache.unflatten(2, (width, slots)).transpose(1, 2).flatten(0, 1)
    return _request(model, inputs), lambda out: out


def _sdpa(dtype: torch.dtype, s: Shape, call: Call) -> Form:
    @functools.cache  # tensors hash by identity, so this runs once for each part of a batch
    def request(*operands: Any) -> Callable[[], torch.Tensor]:
        query, keys, values, mask, causal = operands
        keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
        inputs = {"query": query, "keys": keys, "values": values} | (
            {} if mask is None else {"mask": mask.float().log()}
        )
        parameters = [_parameter(name, list(x.shape), _TYPES[dtype]) for name, x in inputs.items()]
        out = ops.convert(ops.scaled_dot_product_attention(*parameters, causal=causal), np.float32)
        return _request(
            _compile(ov.Model([out], parameters), dtype), {n: x.to(dtype) for n, x in inputs.items()}
        )

    return dense_form(lambda *operands: request(*operands)(), call)


FORMS = {
    f"{operator}, {name}": functools.partial(form, getattr(torch, name))
    for operator, form, names in (
        ("PagedAttention", _paged, ("bfloat16", "float16", "float32")),
        ("SDPA", _sdpa, ("bfloat16", "float32")),
    )
    for name in names
}
