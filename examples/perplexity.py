"""A model's perplexity on a text, and its cache's size, with a float cache and with an int8 one."""

import argparse
import math
import pathlib
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit.hf


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--text", type=pathlib.Path, help="UTF-8; by default Python's own language reference")
    parser.add_argument("--windows", type=int, default=8, help="of 1024 tokens each")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
    windows = [w for w in tokens.split(1024, 1) if w.shape[1] > 1][: max(arguments.windows, 0)]
    if not windows:
        parser.error("it needs at least one window of two tokens")
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)

    def perplexity(caches: Any) -> float:
        losses = [model(w, labels=w, cache=next(caches)).loss * (w.shape[1] - 1) for w in windows]
        return math.exp(sum(losses) / sum(w.shape[1] - 1 for w in windows))

    print(f"{'stock':>8}: perplexity {perplexity(None for _ in windows):.4f}")
    attnkit.hf.enable(model)
    for name, kv_dtype in (arguments.dtype, None), ("int8", torch.int8):
        value = perplexity(attnkit.hf.PagedCache(model.config, kv_dtype) for _ in windows)
        model(windows[0], cache=(cache := attnkit.hf.PagedCache(model.config, kv_dtype)), logits_to_keep=1)
        print(f"{name:>8}: perplexity {value:.4f}, {cache.nbytes // windows[0].shape[1]} cache bytes a token")


if __name__ == "__main__":
    main()
