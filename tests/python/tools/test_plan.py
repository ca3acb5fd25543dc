"""CANN's plans, replayed from their fields as a kernel would read them, and `attnkit plan`."""

import collections
import json
import random
from argparse import Namespace

import pytest

from attnkit import ascend
from attnkit._tools.cli import main
from attnkit._tools.plan.operators import OPERATORS

RING, FLOYD = "ring_attention_update", "fused_floyd_attention_grad"
ROPE, INDEXER = "rope_quant_kvcache", "lightning_indexer"


def tiling(op, chip, dtype="float16", **shape):
    inputs = OPERATORS[op].cann_inputs(Namespace(**OPERATORS[op].sizes | shape, dtype=dtype))
    return ascend.tiling(op, chip, *inputs)


def draw_chip(draw):
    cube = draw.randint(1, 25)
    return {
        "vector_cores": cube * draw.choice((1, 2)),
        "cube_cores": cube,
        "ub_bytes": draw.randint(1 << 14, 1 << 18),
    }


def piece(index, count, each, last):
    return range(index * each, index * each + (last if index == count - 1 else each))


def assert_cuts(size, count, each, last):
    assert 0 < last <= each
    assert (count - 1) * each + last == size


@pytest.mark.parametrize("layout", OPERATORS[RING].layouts)
def test_ring_plans_cover_each_row_once_and_fit(seeds, layout):
    for draw in map(random.Random, seeds(150)):
        chip, (dtype, e) = draw_chip(draw), draw.choice([("float16", 2), ("float32", 4)])
        b, n, s, d = (draw.randint(1, most) for most in (4, 40, 60, draw.choice((200, 3000))))
        plan = tiling(RING, chip, dtype, layout=layout, batch=b, heads=n, length=s, head_size=d)
        f, blocks = Namespace(**plan["fields"]), plan["block_count"]

        def rows_of(block, f=f, blocks=blocks, n=n, s=s):
            if layout == "TND-token-major":
                return piece(block, blocks, f.tnNumCoreEach, f.tnNumCoreTail)
            if layout == "TND-head-major":
                return [
                    t * n + h for t in piece(block, blocks, f.dimTCoreEach, f.dimTCoreTail) for h in range(n)
                ]
            run, part = divmod(block, f.coreNumGroup)
            tokens = piece(part, f.coreNumGroup, f.seqNumCoreEach, f.seqNumCoreTail)
            return [(run * f.bnNumGroup + pair) * s + t for pair in range(f.bnNumGroup) for t in tokens]

        assert sorted(row for block in range(blocks) for row in rows_of(block)) == list(range(b * n * s))
        assert plan["work"] == [len(rows_of(c)) if c < blocks else 0 for c in range(chip["vector_cores"])]
        rows = plan["fields"].get("tnNumLoopEach") or f.seqNumLoopEach * plan["fields"].get(
            "headNumLoopEach", 1
        )
        assert rows * f.headDimLoopEach > 0
        assert rows * (448 + 6 * e * f.headDimLoopEach) <= chip["ub_bytes"]


@pytest.mark.parametrize(
    ("layout", "shape", "key", "blocks", "loops"),
    [
        ("SBH", (2, 1024, 12, 128, "float16"), 100, 48, [128, 128]),
        ("TND-token-major", (1, 1000, 8, 128, "float16"), 110, 64, [128, 128]),
        ("TND-head-major", (1, 1000, 8, 128, "float16"), 120, 63, [15, 8, 128]),
        ("TND-head-major", (1, 1000, 128, 128, "float32"), 120, 63, [1, 72, 128]),
        ("TND-head-major", (1, 1000, 8, 2048, "float32"), 120, 63, [1, 8, 1280]),
    ],
)
def test_worked_ring_plans(layout, shape, key, blocks, loops):
    sizes = dict(zip(("batch", "length", "heads", "head_size", "dtype"), shape, strict=True))
    plan = tiling(RING, "950", layout=layout, **sizes)
    assert (plan["tiling_key"], plan["block_count"]) == (key, blocks)
    assert [value for name, value in plan["fields"].items() if "Loop" in name] == loops


def test_floyd_plans_cover_each_tile_and_element_once_and_fit(seeds):
    for draw in map(random.Random, seeds(200)):
        chip, heads, d = draw_chip(draw), draw.randint(1, 5), draw.choice((32, 64, 128))
        n, m, k = (unit * draw.randint(1, 5) for unit in (16, 128, 128))
        plan = tiling(FLOYD, chip, heads=heads, n=n, m=m, k=k, head_size=d)
        split, blocks, pre, post = (plan["fields"][group] for group in ("split", "blocks", "pre", "post"))
        for axis, size in ("g", n), ("s1", m), ("s2", k), ("sfmgd", d):
            assert_cuts(size, split[f"{axis}Outer"], split.get(f"{axis}Inner", 128), split[f"{axis}Tail"])
        runs = list(map(range, blocks["blockStarts"], blocks["blockEnds"]))
        tiles = heads * split["gOuter"] * split["s1Outer"] * split["s2Outer"]
        assert [tile for run in runs for tile in run] == list(range(tiles))
        assert plan["work"] == [len(run) for run in runs[: chip["vector_cores"]]]
        assert plan["block_count"] <= chip["cube_cores"]

        sizes = {"q": heads * n * m * d, "kv": heads * n * k * d, "k1v1": heads * k * m * d}
        for x, size in sizes.items():
            assert_cuts(size, *(pre[f"{x}PreBlock{name}"] for name in ("Total", "Factor", "Tail")))
            chunk = post[f"{x}PostBaseNum"]
            assert_cuts(size, -(-size // chunk), chunk, post[f"{x}PostTailNum"])
            assert chunk * post[f"{x}PostBlockFactor"] * split["blockOuter"] >= size
            assert 3 * 2 * chunk + 8192 <= chip["ub_bytes"]
        starts = [post[f"{x}WorkSpaceOffset"] for x in ("dq", "dk", "dv", "dk1", "dv1")] + [plan["workspace"]]
        for index, x in enumerate(("q", "kv", "kv", "k1v1", "k1v1")):
            assert starts[index] + 4 * sizes[x] <= starts[index + 1]


def test_rope_plans_cover_each_head_once(seeds):
    for draw in map(random.Random, seeds(100)):
        chip, batch, heads, kv_heads = (
            draw_chip(draw),
            draw.randint(1, 90),
            draw.randint(1, 40),
            draw.randint(1, 8),
        )
        plan = tiling(ROPE, chip, batch=batch, heads=heads, kv_heads=kv_heads, head_size=64)
        work = collections.Counter()
        for block in range(plan["block_count"]):
            work[block % chip["vector_cores"]] += kv_heads + heads * (block % 2)
        assert plan["work"] == [work[core] for core in range(chip["vector_cores"])]
        assert sum(plan["work"]) == batch * (heads + 2 * kv_heads)


def test_indexer_plans_cover_each_visible_tile_once(seeds):
    for draw in map(random.Random, seeds(60)):
        chip, batch, queries, keys = (
            draw_chip(draw),
            draw.randint(1, 5),
            draw.randint(1, 700),
            draw.randint(1, 3000),
        )
        plan = tiling(INDEXER, chip, batch=batch, queries=queries, length=keys)
        tiles = {(i // 8, j) for i in range(queries) for j in range(0, keys - queries + i + 1, 512)}
        assert sum(plan["work"]) == batch * len(tiles)
        assert max(plan["work"]) - min(plan["work"]) <= 1
        assert len(plan["work"]) == plan["block_count"] == chip["cube_cores"]


def chip(vector_cores=48, cube_cores=24, ub_bytes=196608):
    return {"vector_cores": vector_cores, "cube_cores": cube_cores, "ub_bytes": ub_bytes}


@pytest.mark.parametrize(
    ("op", "platform", "shape", "message"),
    [
        (ROPE, "910C", {}, "platform is '910C'"),
        (ROPE, chip(0), {}, "cores of each kind"),
        (ROPE, chip(), {"head_size": 0}, "head size is 0"),
        (ROPE, chip(), {"dtype": "bfloat16"}, "only float16"),
        (ROPE, chip(), {"head_size": 48}, "multiple of 32"),
        (ROPE, chip(), {"heads": 256}, "more than 255 heads"),
        (ROPE, chip(ub_bytes=20000), {}, "does not fit the unified buffer"),
        (RING, chip(ub_bytes=4000), {"layout": "SBH"}, "no row may fit"),
        (RING, chip(), {"layout": "TND-head-major", "heads": 0}, "would divide by"),
        (INDEXER, chip(), {"heads": 32}, "N1 is not 64"),
        (INDEXER, chip(), {"top_k": 4096}, "above 2048"),
        (INDEXER, chip(4096, 4096), {}, "overflow 32 bits"),
        (FLOYD, chip(64, 32), {}, "more than 50 cores"),
        (FLOYD, chip(ub_bytes=8192), {}, "no buffer"),
        (FLOYD, chip(), {"n": 2048, "m": 2048}, "overflow CANN's 32 bits"),
        (FLOYD, chip(), {"heads": 257}, "H above 256"),
    ],
)
def test_what_cann_cannot_plan_is_refused(op, platform, shape, message):
    with pytest.raises(ascend.AscendError, match=message):
        tiling(op, platform, **shape)


@pytest.mark.parametrize("op", [ROPE, RING, INDEXER, FLOYD])
def test_extreme_sizes_get_a_plan_or_a_refusal(seeds, op):
    extremes = (-1, 0, 1, 2, 128, 4096, 2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**39, 2**62, 2**63 - 1)
    outcomes = collections.Counter()
    for seed in seeds(500):
        draw = random.Random(seed)
        sizes = Namespace(**OPERATORS[op].sizes, dtype="float16", layout=draw.choice(OPERATORS[RING].layouts))
        (inputs, attributes), platform = OPERATORS[op].cann_inputs(sizes), chip()
        for _ in range(draw.randint(1, 2)):
            new = draw.choice(extremes)
            if draw.random() < 0.3:
                platform[draw.choice(list(platform))] = new
                continue
            old = draw.choice([size for x in inputs.values() for size in x["shape"]])
            for name, x in inputs.items():
                inputs[name] = {"dtype": x["dtype"], "shape": [new if n == old else n for n in x["shape"]]}
        try:
            plan = ascend.tiling(op, platform, inputs, attributes)
        except ascend.AscendError:
            outcomes["refused"] += 1
        else:
            assert min(plan["block_count"], plan["workspace"], *plan["work"]) >= 0, seed
            outcomes["planned"] += 1
    assert min(outcomes["refused"], outcomes["planned"]) > outcomes.total() / 20, outcomes


@pytest.mark.parametrize("layout", OPERATORS[RING].layouts)
def test_no_tokens_take_no_blocks(layout):
    plan = tiling(RING, "950", layout=layout, length=0)
    assert plan["block_count"] == sum(plan["work"]) == 0


@pytest.mark.parametrize("op", OPERATORS)
def test_the_plan_for_a_cpu_balances_its_threads(capsys, op):
    assert main(["plan", op, "--threads", "4", "--batch", "64" if op == ROPE else "2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["work"] == pytest.approx([25] * 4, abs=4)
    assert plan["idle_cores"] == 0


def test_a_small_call_leaves_threads_idle(capsys):
    main(["plan", "paged_attention", "--threads", "8", "--batch", "1", "--length", "3"])
    assert "7 of 8" in capsys.readouterr().out


def test_the_table_shows_bars_idle_cores_and_what_is_inferred(capsys):
    main(["plan", RING, "--platform", "950", "--batch", "3", "--heads", "11"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"idle cores 31 of 64", f"cores 0-32 {'#' * 40} 1024", f"cores 33-63 {'.' * 40} 0"} < set(lines)
    assert {"workspace 16,777,216 bytes (inferred)", "tiling key 100", "bnNumGroup 1"} < set(lines)


def test_json_keeps_every_digit_of_the_key(capsys):
    main(["plan", FLOYD, "--platform", "48,24,196608", "--json"])
    assert json.loads(capsys.readouterr().out)["tiling_key"] == "10000000000000023434"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["paged_attention", "--platform", "910B"], "not part of its contract"),
        (["paged_attention", "--heads", "7"], "query has 7 heads"),
        (["paged_attention", "--length", "9" * 12], "--length is 999999999999"),
        (["paged_attention", "--length", "9" * 9, "--batch", "999"], "pages"),
        (["paged_attention", "--threads", "9" * 20], "--threads is 9999"),
        ([ROPE, "--platform", "4,2"], "--platform is '4,2'"),
        ([ROPE, "--platform", "950", "--threads", "2"], "--threads is given"),
        ([FLOYD, "--n", "999999", "--m", "999999"], "would not fit"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "request_flags",
    [
        "paged_attention --length 8192",
        "paged_attention --length 4096 --heads 128 --kv-heads 1 --head-size 576",
        "lightning_indexer --length 32768",
    ],
)
def test_one_request_gives_64_cores_work(capsys, request_flags):
    assert main(["plan", *request_flags.split(), "--batch", "1", "--threads", "64", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["idle_cores"] <= 8
    assert max(plan["work"]) < 2 * 100 / 64
