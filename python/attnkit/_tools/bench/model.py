"""`attnkit bench-model`: a transformers model's generation, stock and enabled."""

import copy
import dataclasses
import functools
import itertools
import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

import attnkit.hf
from attnkit._tools.bench.measure import is_machine_busy, machine, warn_if_busy
from attnkit.hf._cache.store import kv_dtype_named

_SHORT_PROMPT, _FIRST_LONG_PROMPT = 16, 512
_REPEAT_SECONDS = 20  # a row that takes less is repeated, the two sides taking turns
_MOST_ROUNDS = 9


@dataclasses.dataclass(frozen=True)
class _Run:
    first_token_seconds: float
    tokens_per_second: float
    cache_bytes: int | None
    tokens: list[list[int]]


def _cache_bytes(cache: Any) -> int:
    if isinstance(cache, attnkit.hf.PagedCache):
        return cache.nbytes
    return sum(
        int(x.nbytes)
        for layer in cache.layers
        for x in (layer.keys, layer.values, *getattr(layer, "compressed_states", {}).values())
    )


def _generate(model: Any, prompts: torch.Tensor, new_tokens: int) -> _Run:
    """The rate leaves out the prompt, and the first token with it."""
    times = [time.perf_counter()]

    def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    result = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        logits_processor=[note_time],
        return_dict_in_generate=True,
    )
    rate = len(prompts) * (new_tokens - 1) / (times[-1] - times[1])
    return _Run(
        times[1] - times[0], rate, _cache_bytes(result.cache), result.sequences[:, -new_tokens:].tolist()
    )


def _generate_continuously(model: Any, prompts: torch.Tensor, new_tokens: int) -> _Run:
    """Prompts and decode steps share batches, so the rate is over the whole call."""
    batch, length = prompts.shape
    requests = [row[: max(length * (index + 1) // batch, 1)] for index, row in enumerate(prompts.tolist())]
    # By default the cache would take most of the free memory, and time to clear it.
    blocks = batch * ((length + new_tokens) // ContinuousBatchingConfig.page_size + 2)
    start = time.perf_counter()
    results = model.generate_batch(
        requests,
        GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1),
        ContinuousBatchingConfig(num_blocks=2 * blocks, max_batch_tokens=512),
        record_timestamps=True,
    ).values()
    rate = batch * new_tokens / (time.perf_counter() - start)
    if errors := [result.error for result in results if result.error] + ["it stopped"] * (
        batch - len(results)
    ):
        raise ValueError(f"generate_batch failed: {errors[0]}")
    first_token = statistics.median(result.timestamps[0] for result in results) - start
    return _Run(first_token, rate, None, [result.generated_tokens for result in results])


def _compare(generate: Callable[[Any], _Run], models: dict[str, Any]) -> dict[str, Any]:
    rounds: list[list[_Run]] = []
    deadline = time.perf_counter() + _REPEAT_SECONDS
    while not rounds or (time.perf_counter() < deadline and len(rounds) < _MOST_ROUNDS):
        rounds.append([generate(model) for model in models.values()])
    row: dict[str, Any] = {
        name: {
            "first_token_seconds": statistics.median(run.first_token_seconds for run in runs),
            "tokens_per_second": statistics.median(run.tokens_per_second for run in runs),
            "cache_bytes": runs[0].cache_bytes,
        }
        for name, runs in zip(models, zip(*rounds, strict=True), strict=True)
    }
    same = sum(a == b for a, b in zip(*(run.tokens for run in rounds[0]), strict=True))
    return row | {"same_sequences": same, "rounds": len(rounds)}


def _line(row: dict[str, Any]) -> str:
    stock, ours = row["stock"], row["attnkit"]
    first = f"{stock['first_token_seconds']:.2f} / {ours['first_token_seconds']:.2f}"
    rates = stock["tokens_per_second"], ours["tokens_per_second"]
    rate = f"{rates[0]:.1f} / {rates[1]:.1f}"
    cache = " / ".join(f"{side['cache_bytes'] / 2**20:.1f}" for side in (stock, ours) if side["cache_bytes"])
    same = f"{row['same_sequences']} of {row['batch']}"
    return _columns(row["length"], row["batch"], first, rate, f"{rates[1] / rates[0]:.2f}x", cache, same)


def _columns(*cells: object) -> str:
    return "".join(f"{cell:>{width}}" for cell, width in zip(cells, (7, 7, 19, 17, 8, 19, 13), strict=True))


def _shapes(arguments: Namespace, limit: int) -> list[tuple[int, int]]:
    longest = limit - arguments.new_tokens
    if (needed := max(arguments.lengths or [1]) + arguments.new_tokens) > limit:
        raise ValueError(f"the prompt and the new tokens make {needed}, but the model takes at most {limit}")
    growing = (_FIRST_LONG_PROMPT * 4**step for step in itertools.count())
    lengths = arguments.lengths or [*itertools.takewhile(lambda length: length < longest, growing), longest]
    shapes = list(itertools.product(lengths, arguments.batches))
    return (
        shapes if arguments.lengths or arguments.continuous else [(min(_SHORT_PROMPT, longest), 1), *shapes]
    )


def _kv_dtype(arguments: Namespace) -> Any:
    flag, names = ("--int8-cache", ["int8"]) if arguments.int8_cache else ("--kv-dtype", arguments.kv_dtype)
    if names is None:
        return None
    if arguments.continuous:
        raise ValueError(f"{flag} does not apply to --continuous, whose cache is transformers' own")
    if len(names) > 2:
        raise ValueError(f"{flag} has {len(names)} formats, but takes one, or the keys' and the values'")
    return kv_dtype_named(names if len(names) == 2 else names[0])


def run(arguments: Namespace) -> int:
    if arguments.new_tokens < 2:
        raise ValueError("--new-tokens is 1, but needs to be at least 2 for a rate")
    kv_dtype = _kv_dtype(arguments)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    try:
        stock: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{arguments.model} cannot be loaded: {error}") from None
    config = stock.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        stock.set_attn_implementation("eager")  # SDPA has no softcap
    stock.generation_config = GenerationConfig()  # greedy, and with no token that ends a sequence
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    models = {"stock": stock, "attnkit": attnkit.hf.enable(ours, kv_dtype)}
    shapes = _shapes(arguments, config.max_position_embeddings)

    generate = _generate_continuously if arguments.continuous else _generate
    for model in ours, stock:
        generate(model, torch.ones(1, 1, dtype=torch.long), 2)  # brings the weights into memory

    setting = {"model": arguments.model, "dtype": arguments.dtype, "stock": stock.config._attn_implementation}
    setting |= machine()
    if not arguments.json:
        print(", ".join(f"{name} {value}" for name, value in setting.items()))
        print("Each pair is stock / attnkit.")
        print(
            _columns(
                "prompt", "batch", "first token, s", "tokens a second", "ratio", "cache, MiB", "same tokens"
            )
        )
    rows, was_busy = [], is_machine_busy()
    for length, batch in shapes:
        prompts = torch.randint(
            config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)
        )
        each = functools.partial(generate, prompts=prompts, new_tokens=arguments.new_tokens)
        rows.append({"length": length, "batch": batch} | _compare(each, models))
        if not arguments.json:
            print(_line(rows[-1]), flush=True)  # as it comes, since a long prompt takes minutes
    if arguments.json:
        print(json.dumps(setting | {"results": rows}, indent=2))
    warn_if_busy("bench-model", was_busy)
    return 0
