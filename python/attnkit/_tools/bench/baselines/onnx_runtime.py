"""ONNX Runtime's GroupQueryAttention, on a contiguous cache that it updates in place."""

import functools
import os

import torch

from attnkit._tools.bench.paged import Call, Form, contiguous, part_by_part
from attnkit._tools.bench.workload import Shape

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import onnxruntime

_TYPES = {torch.float32: "FLOAT", torch.float16: "FLOAT16", torch.int32: "INT32"}
_INPUTS = ("query", "key", "value", "past_key", "past_value", "last_positions", "longest")
_OUTPUTS = ("out", "present_key", "present_value")


def _type_of(dtype: torch.dtype) -> int:
    return int(getattr(onnx.TensorProto, _TYPES[dtype]))


def _session(s: Shape, dtype: torch.dtype) -> onnxruntime.InferenceSession:
    make = onnx.helper
    dtypes = [dtype] * 5 + [torch.int32] * 2 + [dtype] * 3
    ends = [
        make.make_tensor_value_info(name, _type_of(t), None)
        for name, t in zip(_INPUTS + _OUTPUTS, dtypes, strict=True)
    ]
    node = make.make_node(
        "GroupQueryAttention",
        _INPUTS,
        _OUTPUTS,
        domain="com.microsoft",
        num_heads=s.heads,
        kv_num_heads=s.kv_heads,
    )
    graph = make.make_graph([node], "attention", ends[: len(_INPUTS)], ends[len(_INPUTS) :])
    model = make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("com.microsoft", 1)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # a failure is also an exception
    options.add_session_config_entry("session.force_spinning_stop", "1")  # another library runs next
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _group_query_attention(dtype: torch.dtype, s: Shape, call: Call) -> Form:
    session = _session(s, dtype)

    def batched(part: Call) -> Form:
        lengths = part["context_lens"]
        query = part["query"].to(dtype).view(len(lengths), -1, s.heads * s.head_size)
        caches = [contiguous(part, name).to(dtype) for name in ("key_cache", "value_cache")]
        newest = lengths[:, None] + torch.arange(-query.shape[1], 0)
        rows = [cache[torch.arange(len(lengths))[:, None], :, newest].flatten(2) for cache in caches]
        out = torch.empty_like(query)
        tensors = [query, *rows, *caches, lengths - 1, lengths.max(), out, *caches]
        binding = session.io_binding()
        for name, x in zip(_INPUTS + _OUTPUTS, tensors, strict=True):
            bind = binding.bind_input if name in _INPUTS else binding.bind_output
            bind(name, "cpu", 0, _type_of(x.dtype), x.shape, x.data_ptr())

        def run() -> list[torch.Tensor]:
            session.run_with_iobinding(binding)
            return tensors  # keeps them alive, which the binding does not

        return run, lambda _: out.flatten(0, 1)

    # Only a batch that decodes may be ragged.
    return batched(call) if s.queries == 1 else part_by_part(batched, call)


FORMS = {
    f"GroupQueryAttention, {name}": functools.partial(_group_query_attention, getattr(torch, name))
    for name in ("float16", "float32")
}
