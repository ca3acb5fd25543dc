"""`make cuda`'s report on the machine code. It fails if a kernel spills, or a hot loop has got worse."""

import re
import sys
from typing import NamedTuple

from machine_code import kernels_of


class Limits(NamedTuple):
    """For one turn of one warp through a kernel's hot loop."""

    instructions: int
    branches: int
    share: float = 0  # the least share of HMMA, the tensor cores' instruction
    loads: float = 2  # the most LDSM, which is ldmatrix, for each HMMA


# nvcc 13.0's counts for sm_90, and up to 2% more, as any edit moves them a little. Lower them with the code.
LIMITS = {
    "attend<Prefill<64>>": Limits(794, 6),
    "attend<Prefill<128>>": Limits(1050, 6),
    "attend<Prefill<256>>": Limits(882, 6),
    "attend<Decode<64>>": Limits(267, 6),
    "attend<Decode<128>>": Limits(326, 6),
    "attend<Decode<256>>": Limits(426, 6),
    "attend<Latent<16>>": Limits(329, 6, loads=0.67),
    "attend<Latent<64>>": Limits(580, 5, loads=0.42),
    "sum_gradients<KeptQueries<64>>": Limits(485, 3),
    "sum_gradients<KeptQueries<128>>": Limits(629, 3, share=0.3),
    "sum_gradients<KeptQueries<256>>": Limits(593, 3, share=0.3),
    "sum_gradients<KeptKeys<64>>": Limits(606, 3),
    "sum_gradients<KeptKeys<128>>": Limits(851, 3, share=0.3),
    "sum_gradients<KeptKeys<256>>": Limits(640, 3, share=0.3),
    "sweep_cubes<output, 64>": Limits(500, 3),
    "sweep_cubes<query gradient, 64>": Limits(496, 3),
    "sweep_cubes<pair gradient, 64>": Limits(489, 5),
    "estimate<128>": Limits(599, 3, share=0.2),
}
LIMITED_ARCHITECTURE = "sm_90"
GEMM_KERNELS = ("attend", "estimate", "sum_gradients", "sum_mask_gradient", "sweep_cubes")
TENSOR_CORE_PATH = ("HMMA", "LDSM", "LDGSTS")  # mma.sync, ldmatrix and cp.async
# The indexer reads its finalists' keys 16 bytes at a time.
OTHER_NEEDS = {"rescore": (r"LDG?\.E\.128",)}


def without_dtype(kernel):
    return re.sub(r"<(BFloat16|Half), ", "<", kernel.name)


def loop_faults(counts, limits):
    total = counts.total()
    if total > limits.instructions:
        yield f"has {total} instructions in its hot loop, and may have {limits.instructions}"
    if counts["BRA"] > limits.branches:
        yield f"has {counts['BRA']} branches in its hot loop, and may have {limits.branches}"
    if counts["HMMA"] < limits.share * total:
        yield f"has {counts['HMMA']} HMMA among {total} instructions, and needs {limits.share:.0%}"
    if counts["LDSM"] > limits.loads * counts["HMMA"]:
        yield f"has {counts['LDSM']} LDSM for {counts['HMMA']} HMMA, and may have {limits.loads} for each"


def faults_of(kernel):
    family, _, arguments = kernel.name.partition("<")
    is_16_bit_gemm = family in GEMM_KERNELS and not arguments.startswith("float")
    for opcode in TENSOR_CORE_PATH if is_16_bit_gemm else OTHER_NEEDS.get(family, ()):
        if not kernel.uses(opcode):
            yield f"has no {opcode}"
    if kernel.uses("STL|LDL"):
        yield "spills registers"
    if kernel.architecture == LIMITED_ARCHITECTURE and without_dtype(kernel) in LIMITS:
        yield from loop_faults(kernel.hot_loop(), LIMITS[without_dtype(kernel)])


def print_hot_loops(kernels):
    print(f"{'hot loop':46} {'instructions':>12} {'HMMA':>5} {'share':>6} {'LDSM':>5} {'branches':>8}")
    for kernel in sorted(kernels, key=lambda x: (x.architecture, without_dtype(x), x.name)):
        counts = kernel.hot_loop()
        figures = (
            f"{counts['HMMA']:5} {counts['HMMA'] / counts.total():6.1%} {counts['LDSM']:5} {counts['BRA']:8}"
        )
        print(f"{kernel.architecture} {kernel.name:40} {counts.total():12} {figures}")


def main(library):
    kernels = kernels_of(library)
    print_hot_loops([kernel for kernel in kernels if without_dtype(kernel) in LIMITS])
    faults = [f"{x.architecture} {x.name} {fault}" for x in kernels for fault in faults_of(x)]
    found = {without_dtype(kernel) for kernel in kernels}
    faults += [f"{name} is missing" for name in (*LIMITS, *OTHER_NEEDS) if name not in found]
    print(*faults, f"{len(kernels)} kernels, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
