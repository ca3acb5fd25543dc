"""How far each format of the KV cache takes a model's predictions from those with an fp32 cache.

It prints the bits that the cache holds for each value, and the mean KL divergence over a text's tokens.
"""

import argparse
import contextlib
import itertools
import pathlib
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit.hf

FORMATS: dict[str, Any] = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8+int4": (torch.int8, "int4"),
    "int4": "int4",
}
OUTLIER = 64  # a power of two, so that planting it changes no result in fp32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--text", type=pathlib.Path, help="UTF-8; by default Python's own language reference")
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of the text")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--chunks", nargs="+", type=int, default=[100], help="tokens a step; 1 is decoding")
    parser.add_argument(
        "--outliers",
        nargs="+",
        type=int,
        default=[None],
        metavar="PAIR",
        help=f"rotary pairs whose keys become {OUTLIER} times as large, one at a time; 0 turns fastest",
    )
    arguments = parser.parse_args()
    if min(arguments.tokens, *arguments.chunks) < 1:
        parser.error("--tokens and --chunks need to be at least 1")
    return arguments


@contextlib.contextmanager
def outlier_in(model: Any, pair: int | None) -> Iterator[None]:
    """Makes one rotary pair of every head larger in the keys, and smaller in the queries to match."""

    def multiply(attention: Any, factor: float) -> None:
        for projection, by in (attention.k_proj, factor), (attention.q_proj, 1 / factor):
            for weights in projection.parameters():
                weights.unflatten(0, (-1, 2, attention.head_dim // 2))[:, :, pair] *= by

    changed = []
    if pair is not None:
        changed = [x for x in model.modules() if hasattr(x, "k_proj") and not hasattr(x, "k_norm")]
        if not changed or not all(0 <= 2 * pair < x.head_dim for x in changed):
            raise SystemExit("--outliers needs attention like Llama's, and a pair under half its head size.")
    for attention in changed:
        multiply(attention, OUTLIER)
    yield
    for attention in changed:
        multiply(attention, 1 / OUTLIER)


def predict(model: Any, chunks: tuple[torch.Tensor, ...], kv_dtype: Any) -> tuple[torch.Tensor, int]:
    """Each token's log-probabilities, and the bytes of the cache."""
    cache = attnkit.hf.PagedCache(model.config, kv_dtype)
    return torch.cat([model(ids, cache=cache).logits[0].log_softmax(1) for ids in chunks]), cache.nbytes


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][:, : arguments.tokens]
    if tokens.numel() == 0:
        raise SystemExit("The text has no tokens.")
    model = attnkit.hf.enable(AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32"))
    exact, fp32_bytes = predict(model, (tokens,), None)

    print(f"{'format':>10}{'chunk':>7}{'outlier':>9}{'bits':>7}{'mean KL':>10}")
    for name, chunk, pair in itertools.product(arguments.formats, arguments.chunks, arguments.outliers):
        with outlier_in(model, pair):
            got, size = predict(model, tokens.split(chunk, 1), FORMATS[name])
        divergence = torch.nn.functional.kl_div(got, exact, reduction="batchmean", log_target=True)
        print(f"{name:>10}{chunk:>7}{pair!s:>9}{32 * size / fp32_bytes:>7.2f}{divergence:>10.5f}", flush=True)


if __name__ == "__main__":
    main()
