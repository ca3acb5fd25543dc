"""What the ranks of a group do together."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"


def describe(name: str, tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but needs to be a torch tensor")
    return f"{name} {list(tensor.shape)} {tensor.dtype}"


def value_of(option: Any) -> Any:
    """Normalises an option, so that equal values such as 2 and 2.0 print the same on every rank."""
    if isinstance(option, torch.Tensor):
        return option.tolist()
    return option if option is None or isinstance(option, bool) else float(option)


class Ranks:
    """This process's place in a group. Without ``init_process_group`` it is a group of one."""

    def __init__(self, operator: str, group: Group) -> None:
        self.operator, self.group = operator, group
        alone = group is None and not (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(group), dist.get_world_size(group))
        if self.rank < 0:
            raise ValueError(f"{operator}: this process is not in group, but needs to be")

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return parts

    @contextlib.contextmanager
    def agreement(self) -> Iterator[list[str]]:
        """Raises on every rank if the block fails on any, or if the claims that they add to the list differ.

        A rank that raised alone, or sent another size than its neighbour expects, would hang the rest.
        """
        claims: list[str] = []
        failure = None
        try:
            yield claims
        except Exception as error:
            failure = error
        report = f"failed with '{failure}'" if failure else f"has {', '.join(claims)}"
        reports: list[Any] = [report] * self.size
        if self.size > 1:
            digest = int.from_bytes(hashlib.blake2b(report.encode(), digest_size=7).digest(), "big")
            device = "cpu" if "gloo" in dist.get_backend(self.group) else "cuda"
            if any(other != digest for other in self.gather(torch.tensor([digest], device=device))):
                dist.all_gather_object(reports, report, self.group)
        if isinstance(failure, (TypeError, ValueError)):
            raise type(failure)(f"{self.operator}: {failure}") from None
        if failure:
            raise failure
        others = [rank for rank, other in enumerate(reports) if other != report]
        if others:
            other = min(others, key=lambda rank: not reports[rank].startswith("failed"))
            raise ValueError(
                f"{self.operator}: rank {other} {reports[other]} and rank {self.rank} {report}, "
                "but they need to agree"
            )

    def pass_on(self, tensor: torch.Tensor, tag: int) -> Callable[[], torch.Tensor]:
        """Starts to send to the next rank. The function returned waits for what the previous one sent."""
        if self.size == 1:
            return lambda: tensor
        received = torch.empty_like(tensor)
        moves = ((dist.isend, tensor, 1), (dist.irecv, received, -1))
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(move, x, group=self.group, tag=tag, group_peer=(self.rank + step) % self.size)
                for move, x, step in moves
            ]
        )

        def wait() -> torch.Tensor:
            while transfers:
                transfers.pop().wait()
            return received

        return wait
