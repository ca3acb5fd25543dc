"""Reads a build's machine code: its products use the tensor cores, and its kernels spill no registers."""

import importlib.util
import os
import pathlib
import re
import subprocess
import sys

PRODUCTS = ("attend", "estimate", "sum_gradients", "sum_mask_gradient", "sweep_cubes")
TENSOR_CORE_PATH = ("HMMA", "LDSM", "LDGSTS")  # mma.sync, ldmatrix and cp.async


def cuobjdump(*arguments):
    # The toolkit's, or else that of the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.
    packages = importlib.util.find_spec("nvidia")
    roots = packages.submodule_search_locations if packages else []
    folders = [str(folder) for root in roots for folder in pathlib.Path(root).glob("cu*/bin")]
    path = os.pathsep.join([os.environ["PATH"], *folders])
    return subprocess.check_output(["cuobjdump", *arguments], env=os.environ | {"PATH": path}, text=True)


def faults_of(name, code):
    is_product = any(f"::{kernel}<" in name for kernel in PRODUCTS)
    wanted = TENSOR_CORE_PATH if is_product and not re.search(r"<float\b", name) else ()
    faults = [f"has no {instruction}" for instruction in wanted if instruction not in code]
    return faults + (["spills registers"] if re.search(r"\b(STL|LDL)\b", code) else [])


def main(library):
    pieces = re.split(r"Function : (\S+)", cuobjdump("--dump-sass", library))
    names = subprocess.check_output(["c++filt"], input="\n".join(pieces[1::2]), text=True).splitlines()
    faults = [
        f"{name} {fault}"
        for name, code in zip(names, pieces[2::2], strict=True)
        for fault in faults_of(name, code)
    ]
    faults += [
        f"{kernel} is missing" for kernel in PRODUCTS if not any(f"::{kernel}<" in name for name in names)
    ]
    print(*faults, f"{len(names)} kernels, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
