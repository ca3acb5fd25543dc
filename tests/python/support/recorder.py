"""Lists the calls of attnkit's operators that reach PyTorch's dispatcher."""

from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnkit":
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))
