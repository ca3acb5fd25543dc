"""The streams and the memory that a call on a GPU gets from PyTorch."""

import torch


def stream_and_memory(device: int, size: int) -> tuple[int, torch.Tensor]:
    """Gives the binding the current stream, and ``size`` bytes for a workspace or a plan."""
    memory = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
    return torch.cuda.current_stream(device).cuda_stream, memory


# A captured graph holds only the address of a plan's lists, and may be replayed after the plan is gone.
_CAPTURED_MEMORY: dict[int, torch.Tensor] = {}


class PlanStream:
    """The stream on which a plan's kernel was just queued, to fill ``memory``."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        self._stream = torch.cuda.current_stream(memory.device)
        self._filled = self._stream.record_event()
        self._captured = torch.cuda.is_current_stream_capturing()

    def share_with_current_stream(self) -> None:
        """Makes the current stream wait for the plan, and the allocator wait for that stream."""
        if torch.cuda.is_current_stream_capturing() and not self._captured:
            _CAPTURED_MEMORY[self._memory.data_ptr()] = self._memory
        stream = torch.cuda.current_stream(self._memory.device)
        if stream == self._stream:
            return
        # An event can be waited for only on its own side of a graph's capture. torch.cuda.graph waits for
        # the device before it captures.
        if torch.cuda.is_current_stream_capturing() == self._captured:
            stream.wait_event(self._filled)
        self._memory.record_stream(stream)
