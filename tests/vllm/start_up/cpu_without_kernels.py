"""vLLM's CPU platform with none of its compiled code. PyTorch runs the layers, and Triton's interpreter the
bookkeeping. There is no attention kernel but attnkit's."""

import torch
from vllm.platforms.cpu import CpuPlatform


def run_experts(out, rows, gate_up, down, gate_up_bias, down_bias, weights, experts, skip_weights, act, isa):
    """gpt-oss's mixture of experts. That model stands for those with sinks."""
    assert act == "swigluoai"
    assert not skip_weights
    hidden = torch.einsum("tc,tkoc->tko", rows, gate_up[experts]) + gate_up_bias[experts]
    gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
    hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    results = torch.einsum("tkc,tkoc->tko", hidden, down[experts]) + down_bias[experts]
    out.copy_((results * weights[..., None]).sum(1))


class CpuWithoutKernels(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
        torch.ops._C.cpu_fused_moe = run_experts

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(vllm_config)
