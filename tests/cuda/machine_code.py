"""Reads the kernels of a build from its disassembly, and finds each one's hot loop."""

import collections
import dataclasses
import importlib.util
import os
import pathlib
import re
import subprocess

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_.]+)\s*([^;]*);")
FLOYD_PASSES = ("output", "query gradient", "pair gradient", "mask gradient")
JUMPS = ("BRA", "BRX", "EXIT", "RET", "BPT")


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: int
    is_predicated: bool
    opcode: str  # with its modifiers, as in LDG.E.128
    operands: str

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def target(self):
        return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16) if self.name == "BRA" else None

    @property
    def falls_through(self):
        has_condition = self.is_predicated or "," in self.operands or self.opcode != self.name
        return self.name not in JUMPS or (has_condition and self.name in ("BRA", "EXIT"))


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str  # as "attend<BFloat16, Prefill<128>>"
    architecture: str  # as "sm_90"
    code: list

    def uses(self, opcode):
        return any(re.match(rf"({opcode})\b", x.opcode) for x in self.code)

    def hot_loop(self):
        """Counts the instructions, by name, that one warp runs in one turn of the loop around the GEMMs.

        Of the ways through that loop it takes the one with the most tensor-core instructions, and of those
        the shortest. The GEMMs have to be unrolled.
        """
        index_of = {x.address: index for index, x in enumerate(self.code)}
        loops = [
            (index_of[x.target], end) for end, x in enumerate(self.code) if (x.target or 1e9) <= x.address
        ]
        turns = [self._best_way(begin, end, index_of) for begin, end in loops]
        best = min((turn for turn in turns if turn), key=_cost)
        return collections.Counter(self.code[index].name for index in best[1])

    def _best_way(self, begin, end, index_of):
        """Gives the tensor-core instructions on the way, and the indices of all."""
        ways = {begin: (0, None, 0)}  # to each instruction: the products, the one before, and the length
        for index in range(begin, end):
            if index not in ways:
                continue
            x, (products, _, length) = self.code[index], ways[index]
            way = products + (x.name == "HMMA"), index, length + 1
            for following in [index + 1] * x.falls_through + [index_of.get(x.target, -1)]:
                known = ways.get(following)
                if index < following <= end and (not known or (-way[0], way[2]) < (-known[0], known[2])):
                    ways[following] = way
        if end not in ways:
            return None
        indices = [end]
        while indices[-1] != begin:
            indices.append(ways[indices[-1]][1])
        return ways[end][0], indices[::-1]


def _cost(turn):
    products, indices = turn
    return -products, len(indices)


def cuobjdump(*arguments):
    # The toolkit's, or else that of the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.
    packages = importlib.util.find_spec("nvidia")
    roots = packages.submodule_search_locations if packages else []
    folders = [str(folder) for root in roots for folder in pathlib.Path(root).glob("cu*/bin")]
    path = os.pathsep.join([os.environ["PATH"], *folders])
    return subprocess.check_output(["cuobjdump", *arguments], env=os.environ | {"PATH": path}, text=True)


def short_name(demangled):
    name = re.sub(r"attnkit::cuda::|floyd::|\(anonymous namespace\)::|^void ", "", demangled)
    name = re.sub(r"\(Pass\)(\d)", lambda match: FLOYD_PASSES[int(match[1])], name)
    return name.partition("(")[0].replace(" >", ">")


def parse(disassembly):
    pieces = re.split(r"Function : (\S+)", disassembly)
    names = subprocess.check_output(["c++filt"], input="\n".join(pieces[1::2]), text=True).splitlines()
    architecture = None
    for name, before, text in zip(names, pieces[:-1:2], pieces[2::2], strict=True):
        architecture = [architecture, *re.findall(r"code for (sm_\w+)", before)][-1]
        code = [
            Instruction(int(at, 16), bool(guard), *rest) for at, guard, *rest in INSTRUCTION.findall(text)
        ]
        yield Kernel(short_name(name), architecture, code)


def kernels_of(library):
    return list(parse(cuobjdump("--dump-sass", library)))
