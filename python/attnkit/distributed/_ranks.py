"""What the ranks of a group do together. No other module calls ``torch.distributed``.

It keeps to what NCCL has. Messages are contiguous bytes on a device that the group serves, and have no tags.
Every rank starts the same transfers in the same order, each send in one batch with its receive.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from attnkit._ops.torch_library import is_strided

Group: TypeAlias = "dist.ProcessGroup | None"
_Function = TypeVar("_Function", bound=Callable[..., Any])

# How a rank's report starts.
_REFUSED, _FAILED = "failed with", "broke off with"
_MOST_VALUES_SHOWN = 32
_CALL_NUMBERS = itertools.count()


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but needs to be a torch tensor")
    if not is_strided(tensor):
        raise TypeError(f"{name} is sparse, nested or quantised, but needs to be plain")


def describe(name: str, tensor: Any, *, packed: bool = False) -> str:
    """What the ranks' tensors have in common. Packed shards may differ in their number of tokens."""
    check_tensor(name, tensor)
    sizes = ["T" if packed and axis == 0 else str(size) for axis, size in enumerate(tensor.shape)]
    return f"{name} [{', '.join(sizes)}] {tensor.dtype}"


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "big")


def value_of(option: Any) -> Any:
    """Normalises an option, so that equal values such as 2 and 2.0 print the same on every rank."""
    if not isinstance(option, torch.Tensor):
        return option if option is None or isinstance(option, bool) else float(option)
    values = option.cpu().tolist()
    if option.numel() <= _MOST_VALUES_SHOWN:
        return values
    return f"{option.numel()} values with the hash {_digest(str(values).encode()):x}"


def _bytes_of(contiguous: torch.Tensor) -> torch.Tensor:
    """Each back end lacks some dtypes, but all have this one."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


class Ranks:
    """This process's place in a group, for one call. Without ``init_process_group`` it is a group of one."""

    def __init__(self, operator: str, group: Group) -> None:
        self.operator, self.group = operator, group
        alone = group is None and not (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(group), dist.get_world_size(group))
        if self.rank < 0:
            raise ValueError(f"{operator}: this process is not in group, but needs to be")
        # Tells this call from others like it. It is the same on every rank once they have agreed.
        self.call_number: int | None = None
        pairs = dist.get_backend_config(group).split(",") if self.size > 1 else []
        self._backend_for = dict(pair.split(":") for pair in pairs)

    def uncompiled(self, function: _Function) -> _Function:
        """Keeps ``torch.compile`` out of a function that waits for other ranks, which no graph can hold."""
        if self.size > 1 and torch.compiler.is_compiling():
            function = torch.compiler.disable(function)
        return function

    def check_device(self, name: str, tensor: torch.Tensor, *, relayed: bool = False) -> str:
        """Refuses a tensor that the group cannot carry. Returns a claim about its device."""
        device = tensor.device.type
        if self.size > 1 and device not in self._backend_for:
            served = " or ".join(self._backend_for)
            raise ValueError(f"{name} is on {device}, but the group's back end needs it on {served}")
        if relayed and device != "cpu" and self._backend_for.get(device) == "gloo":
            raise ValueError(f"{name} is on {device}, but gloo sends from rank to rank only on cpu")
        return f"{name} on {device}"

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stacks every rank's tensor. They have one shape and dtype."""
        if self.size == 1:
            return tensor[None]
        parts = tensor.new_empty((self.size, *tensor.shape))
        if parts.numel():
            own = _bytes_of(tensor.resolve_conj().resolve_neg().contiguous())
            dist.all_gather([_bytes_of(part) for part in parts], own, self.group)
        return parts

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's tensor. The others' give only the shape and dtype, and stay as they are."""
        if self.size == 1 or not tensor.numel():
            return tensor
        shared = tensor.new_empty(tensor.shape)
        if self.rank == 0:
            shared.copy_(tensor)
        dist.broadcast(_bytes_of(shared), group=self.group, group_src=0)
        return shared

    @contextlib.contextmanager
    def agreement(self) -> Iterator[list[str]]:
        """Raises on every rank if the block fails on any, or if the claims that they add to the list differ.

        A rank that raised alone, or sent another size than its neighbour expects, would hang the rest.
        """
        claims: list[str] = []
        try:
            yield claims
        except (TypeError, ValueError) as error:
            self._exchange(f"{_REFUSED} '{error}'")
            kind: type[Exception] = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.operator}: {error}") from None
        except Exception as error:
            self._exchange(f"{_FAILED} {error!r}")
            raise
        own = f"is in {self.operator} with {', '.join(claims)}"
        others = {rank: report for rank, report in enumerate(self._exchange(own)) if report != own}
        for rank, report in others.items():
            if report.startswith((_REFUSED, _FAILED)):
                kind = ValueError if report.startswith(_REFUSED) else RuntimeError
                raise kind(f"{self.operator}: rank {rank} {report}")
        if others:
            raise ValueError(
                f"{self.operator}: rank {min(others)} {others[min(others)]} and rank {self.rank} {own}, "
                "but they need to agree"
            )

    def _exchange(self, report: str) -> list[str]:
        """Every rank's report. The texts travel only if their digests differ."""
        if self.size == 1:
            return [report]
        text = report.encode(errors="replace")
        summaries = self._gather_numbers([_digest(text), len(text), next(_CALL_NUMBERS)], torch.int64)
        digests, lengths, call_numbers = zip(*summaries, strict=True)
        if self.call_number is None:
            self.call_number = call_numbers[0]
        if len(set(digests)) == 1:
            return [report] * self.size
        texts = self._gather_numbers(list(text.ljust(max(lengths))), torch.uint8)
        return [bytes(other[:length]).decode() for other, length in zip(texts, lengths, strict=True)]

    def _gather_numbers(self, numbers: list[int], dtype: torch.dtype) -> list[list[int]]:
        device = "cpu" if "cpu" in self._backend_for else next(iter(self._backend_for))
        return self.gather(torch.tensor(numbers, dtype=dtype, device="cpu").to(device)).cpu().tolist()


class Relay:
    """A contiguous tensor that each rank passes to the next.

    It takes all its memory at the start, so that a rank which runs out later can still pass it on.
    """

    def __init__(self, ranks: Ranks, held: torch.Tensor) -> None:
        self._ranks, self._held = ranks, held
        self._arriving = held.new_empty(held.shape)
        self._transfers: list[dist.Work] | None = None

    def held(self) -> torch.Tensor:
        """What this rank holds, once any transfer has ended. It may be read until the next one has."""
        if self._transfers is not None:
            while self._transfers:
                self._transfers.pop().wait()
            self._held, self._arriving, self._transfers = self._arriving, self._held, None
        return self._held

    def pass_on(self) -> None:
        """Starts to send what this rank holds to the next, and to receive from the previous."""
        if self._held.numel():
            ranks, leaving = self._ranks, self.held()
            moves = (dist.isend, leaving, ranks.rank + 1), (dist.irecv, self._arriving, ranks.rank - 1)
            self._transfers = dist.batch_isend_irecv(
                [
                    dist.P2POp(move, _bytes_of(x), group=ranks.group, group_peer=peer % ranks.size)
                    for move, x, peer in moves
                ]
            )
