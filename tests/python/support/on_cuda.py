"""Runs the CPU's tests on the CUDA kernels: a call's tensors go to the device with their strides and back."""

import contextlib

import torch


class CoreOnCuda:
    """Takes the place of attnkit._core. On the stand-in the device's memory is the CPU's."""

    def __init__(self, core, kind):
        assert core.has_cuda()
        self.device = {"gpu": "cuda", "stand-in": "cpu"}[kind]
        self._core, self._mirrors = core, True

    def __getattr__(self, name):
        member = getattr(self._core, name)
        if name in self._core.TABLES:
            return lambda *arguments: self._call(lambda mirrored: member(*mirrored), arguments)
        if name.removeprefix("plan_") in self._core.TABLES:
            return lambda arguments, threads: self._call(
                lambda mirrored: member(mirrored, threads), arguments
            )
        return member

    @contextlib.contextmanager
    def unchanged(self):
        self._mirrors = False
        try:
            yield
        finally:
            self._mirrors = True

    def _call(self, function, arguments):
        if self.device == "cpu":
            import attnkit._ops.cuda

            attnkit._ops.cuda.stream_and_memory = lambda device, size: (
                0,
                torch.full((size,), -1, dtype=torch.int8),
            )
        if not self._mirrors:
            return function(arguments)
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

        result = function(tuple(map(mirror, arguments)))
        for own, there in storages.values():
            own.copy_(there)
        self._core.check_errors()
        return result
