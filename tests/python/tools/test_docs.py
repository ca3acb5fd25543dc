"""The manual's samples run, its signatures are the functions' own, and its commands and links exist."""

import ast
import inspect
import pathlib
import re
import shlex
import subprocess
import sys

import floydnet.transformer
import pytest

import attnkit
from attnkit import distributed
from attnkit._tools import cli

ROOT = pathlib.Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = vars(attnkit) | {name: getattr(distributed, name) for name in distributed.__all__}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text())]


def is_signature(block):
    return block.partition("(")[0] in PUBLIC


SIGNATURES = [block for block in blocks("python") if is_signature(block)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_samples_run_in_order(page, monkeypatch):
    monkeypatch.setattr(floydnet.transformer, "pivotal_attention", None)  # so that it is restored
    names = {}
    for block in blocks("python", [page]):
        try:
            exec("" if is_signature(block) else block, names)
        except OSError as error:
            if "from_pretrained" not in block:
                raise
            pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.parametrize("block", SIGNATURES, ids=lambda b: b.partition("(")[0])
def test_a_signature_is_the_functions_own(block):
    (definition,) = ast.parse(f"def {block.partition('#')[0].strip()}: ...").body
    names = {}
    exec(ast.unparse(definition), names)
    documented, real = (
        {p.name: (p.kind, p.default) for p in inspect.signature(space[definition.name]).parameters.values()}
        for space in (names, PUBLIC)
    )
    if rest := definition.args.kwarg:  # stands for the other keywords
        del documented[rest.arg]
        by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
        real = {name: p for name, p in real.items() if name in documented or p[0] == by_position}
    assert list(documented.items()) == list(real.items())


@pytest.mark.parametrize("block", blocks("cpp"), ids=range(len(blocks("cpp"))))
def test_a_cpp_sample_compiles(block):
    compiler = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-x", "c++", "-"]
    subprocess.run(compiler, input=block, text=True, check=True)


def test_the_cmake_sample_is_the_examples_own():
    (block,) = blocks("cmake")
    assert block in (ROOT / "examples/CMakeLists.txt").read_text()


def test_the_npu_sample_is_the_examples_own_and_runs():
    (block,), example = blocks("py"), ROOT / "examples/npu_decode.py"
    assert example.read_text().endswith(block)
    output = subprocess.check_output([sys.executable, "-m", "attnkit.ascend", example], text=True)
    assert output.endswith(": (1, 32, 128)\n")


def test_commands_exist():
    lines = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["attnkit"]]
    assert all(cli._parser().parse_args(words).run for words in commands)
    named = {
        target for page in PAGES for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", page.read_text())
    }
    assert commands
    assert named
    assert named <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (path, anchor)
