"""Holds gloo to NCCL's rules, and records what it is asked to do.

Inside `LikeNccl()` every group serves one device, which is not the CPU, and tensors on it do not mix with the
CPU's. "meta" stands in for that device, as PyTorch accepts the name on any machine. The values are kept in
CPU tensors, which is what gloo and the kernels get.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
# From ncclDataType in PyTorch's NCCLUtils.hpp, without those that depend on NCCL's version.
NCCL_DTYPES = {
    torch.int8,
    torch.uint8,
    torch.bool,
    torch.int32,
    torch.int64,
    torch.half,
    torch.float,
    torch.double,
}
# NCCL has more, but a new one should be checked against it before it is listed here.
COLLECTIVES = {torch.ops.c10d.allgather_.default, torch.ops.c10d.broadcast_.default}
CROSS_DEVICES = {torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, device=DEVICE)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("this tensor is used outside LikeNccl()")


def on_host(tree):
    return tree_map_only(OnDevice, lambda x: x.on_host, tree)


def check_message(x):
    assert isinstance(x, OnDevice), "NCCL takes no CPU tensor"
    assert x.dtype in NCCL_DTYPES, f"NCCL lacks {x.dtype}"
    assert x.is_contiguous(), "NCCL takes only contiguous tensors"
    assert x.numel(), "some versions of NCCL hang on an empty message"
    return str(x.dtype), x.numel()


class LikeNccl(TorchDispatchMode):
    """`log` lists this rank's operations, with each peer as a distance round the ring."""

    def __init__(self):
        super().__init__()
        self.log, self._in_batch = [], False
        self._start_batch = dist.batch_isend_irecv

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(
            mock.patch.multiple(
                dist, get_backend_config=lambda group=None: f"{DEVICE}:nccl", batch_isend_irecv=self._batch
            )
        )
        return super().__enter__()

    def __exit__(self, *details):
        self._patches.close()
        return super().__exit__(*details)

    def assert_cannot_deadlock(self, group=None):
        """NCCL runs a rank's operations in order, and each may block until its peers start theirs.

        They all end if every rank's n-th operation is the same, and each batch receives what it sends.
        """
        logs = [None] * dist.get_world_size(group)
        dist.all_gather_object(logs, self.log, group)
        assert all(log == self.log for log in logs), "the ranks' operations differ"

    def _batch(self, operations):
        sent, received = [], []
        for op in operations:
            assert op.tag == 0, "NCCL ignores tags"
            ahead = op.group_peer - dist.get_rank(op.group)
            transfers, distance = (sent, ahead) if op.op is dist.isend else (received, -ahead)
            transfers.append((distance % dist.get_world_size(op.group), *check_message(op.tensor)))
            op.tensor = op.tensor.on_host
        assert sent == received, "a batch has to receive what its peers' batches send"
        self.log.append(("batch", sent))
        with mock.patch.object(self, "_in_batch", True):
            return self._start_batch(operations)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if function.namespace == "c10d" and not self._in_batch:
            assert function in COLLECTIVES, f"{function} is not allowed, or needs to be in a batch"
            (message,) = {check_message(x) for x in tensors}
            self.log.append((str(function), message))
        on_device = any(isinstance(x, OnDevice) for x in tensors)
        if on_device and function not in CROSS_DEVICES:
            assert all(isinstance(x, OnDevice) or not x.ndim for x in tensors), f"{function} mixes devices"
        if kwargs.get("device") is not None:
            on_device, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
        results = function(*on_host(args), **on_host(kwargs))
        if function._schema.is_mutable and function.namespace == "aten":
            return args[0]
        return tree_map_only(torch.Tensor, OnDevice, results) if on_device else results
