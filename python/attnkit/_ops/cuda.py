"""What the binding asks of PyTorch for a call on a GPU."""

import torch


def stream_and_workspace(device: int, workspace_bytes: int) -> tuple[int, torch.Tensor]:
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=torch.device("cuda", device))
    return torch.cuda.current_stream(device).cuda_stream, workspace
