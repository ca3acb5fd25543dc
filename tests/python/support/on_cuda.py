"""Runs the CPU's tests on the CUDA kernels: a call's tensors go to the device as they lie, and return."""

import contextlib
import functools

import torch

OPERATORS = (
    *("paged_attention", "sparse_attention", "lightning_indexer"),
    *("write_kv_cache", "rope_quant_kvcache", "compress_kv_cache"),
    *("attention", "attention_grad", "floyd_attention", "floyd_attention_grad"),
    *("merge_attention", "ring_attention_update"),
)


class CoreOnCuda:
    """Takes the place of attnkit._core. On the stand-in the device's memory is the CPU's."""

    def __init__(self, core, kind):
        assert core.has_cuda()
        self.device = {"gpu": "cuda", "stand-in": "cpu"}[kind]
        self._core, self._mirrors = core, True

    def __getattr__(self, name):
        member = getattr(self._core, name)
        return functools.partial(self._call, member) if name in OPERATORS else member

    @contextlib.contextmanager
    def unchanged(self):
        self._mirrors = False
        try:
            yield
        finally:
            self._mirrors = True

    def _call(self, operator, *arguments):
        if self.device == "cpu":
            import attnkit._ops.cuda

            attnkit._ops.cuda.stream_and_workspace = lambda device, size: (
                0,
                torch.full((size,), -1, dtype=torch.int8),
            )
        if not self._mirrors:
            return operator(*arguments)
        storages = {}

        def mirror(x):
            if not isinstance(x, torch.Tensor):
                return x
            own = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
            if own.data_ptr() not in storages:
                storages[own.data_ptr()] = own, own.to(self.device, copy=True)
            there = storages[own.data_ptr()][1].untyped_storage()
            return torch.empty(0, dtype=x.dtype, device=self.device).set_(
                there, x.storage_offset(), x.shape, x.stride()
            )

        operator(*map(mirror, arguments))
        for own, there in storages.values():
            own.copy_(there)
        return self._core.check_errors()
