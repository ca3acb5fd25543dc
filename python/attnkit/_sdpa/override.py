"""The public switch. It needs no PyTorch until it is entered."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def override_sdpa() -> Iterator[None]:
    """Inside it, this thread's calls of PyTorch's ``scaled_dot_product_attention`` run on attnkit.

    So does the attention of ``nn.MultiheadAttention`` and the Transformer layers, unless it has to return its
    weights. A call that attnkit cannot serve, such as one in fp64, goes to PyTorch. It is a decorator too.
    """
    from attnkit._sdpa import dispatch

    with dispatch.overriding(True):
        yield
