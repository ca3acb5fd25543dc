"""The rules of docs/architecture.md that the compiler does not enforce."""

import collections
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[3]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("include", "src", "python", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cpp", ".cu", ".py", ".pyi") and "__pycache__" not in path.parts
}

# The first folder that holds a file decides what it may include, besides the public headers.
MAY_INCLUDE = {
    "include/": (),
    "src/core/": ("core/",),
    "src/ops/": ("core/", "ops/"),
    "src/cpu/schedule/": ("core/", "ops/", "cpu/schedule/"),
    "src/cpu/simd/": ("cpu/simd/",),
    "src/cpu/kernels/": ("core/", "ops/", "cpu/"),
    "src/cpu/": ("core/", "ops/", "cpu/schedule/", "cpu/runtime/", "cpu/scalar/"),
    "src/cuda/sm80/": ("core/", "ops/", "cuda/"),
    "src/cuda/": ("core/", "ops/", "cuda/common/", "cuda/runtime/"),
    "src/ascend/": ("core/", "ascend/"),
}

# What only a concept's owner does, and the files that are that owner.
OWNERS = {
    "names an encoding": (r"Encoding::k(?!Float32)", r"kv_format\.h|/codec\.h"),
    "treats int8 apart": (
        r"DType::kInt8",
        r"kv_format\.h|/codec\.h|cache_check\.cpp|paged_attention\.cpp|gemm/registry\.h|self_check\.cpp"
        r"|code_range\.h|narrow_codes\.h|tile_reader\.cpp|tensor\.cpp|views\.cpp|formats/rows\.|numbers\.h|launcher\.h",
    ),
    "reads a score edit's terms": (
        r"(\.|->)(softcap|alibi_slope|excluded_score)\b|\btanh",
        r"src/ops/|score_edits\.h|simd/",
    ),
    "reads a block table": (r"block_tables\.integer", r"addressing\.h"),
    "names a dot instruction": (r"\b(Float|Integer|Byte|Bf16)Dot\b", r"kernels/(gemm|matrix)/"),
    "knows the packed layout of B": (
        r"\bkPanel(Width|Vectors)\b",
        r"kernels/gemm/(register_tile|vector_micro_kernel|panel_packing)\.|kernels/matrix/",
    ),
    "keeps state for a thread": (r"\bthread_local\b", r"runtime/(executor|workspace)\.cpp"),
}


def test_no_folder_has_more_than_twenty_files():
    counts = collections.Counter(str(pathlib.PurePath(name).parent) for name in SOURCES)
    assert max(counts.values()) <= 20, counts.most_common(3)


def test_includes_point_one_way():
    files = {name: text for name, text in SOURCES.items() if name.startswith(("include/", "src/"))}
    assert len(files) > 100
    for name, text in files.items():
        allowed = next(prefixes for folder, prefixes in MAY_INCLUDE.items() if name.startswith(folder))
        for header in re.findall(r'#include "(.+)"', text):
            assert header.startswith(("attnkit/", *allowed)), f"{name} includes {header}"


@pytest.mark.parametrize("deed", OWNERS)
def test_a_concept_has_one_owner(deed):
    pattern, owners = OWNERS[deed]
    doers = [name for name, text in SOURCES.items() if name.startswith("src/") and re.search(pattern, text)]
    assert doers
    assert [name for name in doers if not re.search(owners, name)] == []


def test_every_micro_kernel_is_registered():
    folder = "src/cpu/kernels/gemm/"
    texts = [text for name, text in SOURCES.items() if name.startswith((folder, "src/cpu/kernels/matrix/"))]
    # A micro-kernel, and also a dot instruction, says which operands it takes.
    bodies = [
        found
        for text in texts
        for found in re.findall(r"(?ms)^(?:struct|class) (\w+)[^;{]*\{$(.*?)^\};", text)
    ]
    types = [name for name, body in bodies if "Operands kOperands" in body]
    assert {"VectorMicroKernel", "MatrixMicroKernel", "FloatDot"} <= set(types)
    assert [name for name in types if not re.search(rf"\b{name}\b", SOURCES[folder + "registry.h"])] == []


def test_the_operator_list_has_every_public_operator():
    headers = "".join(text for name, text in SOURCES.items() if name.startswith("include/"))
    declared = set(re.findall(r"void check\(const (\w+)&", headers))
    assert declared == set(re.findall(r"X\((\w+), \w+\)", SOURCES["src/ops/operator_list.h"]))
    assert "PagedAttention" in declared
