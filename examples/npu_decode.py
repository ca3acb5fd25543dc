"""One decode step as a program for an Ascend NPU has it. Run it with `python -m attnkit.ascend`."""

import torch
import torch_npu

query, out = torch.randn(2, 1, 32, 128, dtype=torch.float16, device="npu")
keys, values = torch.randn(2, 4, 16, 8, 128, dtype=torch.float16, device="npu")  # 4 pages of 16 tokens
table, lengths = (
    torch.tensor([[2, 0]], dtype=torch.int32, device="npu"),
    torch.tensor([20], dtype=torch.int32),
)
kv_heads, heads, scale = 8, 32, 128**-0.5
torch_npu._npu_paged_attention(query, keys, values, kv_heads, heads, scale, table, lengths, out)
print(f"decoded on {torch_npu.npu.get_device_name()}: {tuple(out.shape)}")
