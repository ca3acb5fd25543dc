"""Lets the vLLM wheel on PyPI, which is built for CUDA, start on a CPU. Only the tests need this."""


def platform_name():
    return "cpu_without_kernels.CpuWithoutKernels"
