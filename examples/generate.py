"""Generates text with stock transformers and with attnkit, and compares their tokens and speed."""

import argparse
import itertools
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit.hf

PROMPTS = (
    "The capital of France is",
    "A lighthouse keeper writes in her diary every night. Tonight she begins:",
    "def fibonacci(n):",
    "A page may lie anywhere in memory, and a table says where each one is. This helps because",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", action="append", help="may be given several times")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="repeat each prompt up to this length")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--int8-cache", action="store_true")
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or arguments.prompt_tokens < 0 or "" in (arguments.prompt or ()):
        parser.error("it needs at least 2 new tokens, and no prompt that is empty")
    return arguments


def generate(name: str, model: Any, inputs: Any, new_tokens: int) -> torch.Tensor:
    """Greedy tokens. It prints the time to the first, and the rate of the rest."""
    times = [time.perf_counter()]

    def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    tokens: torch.Tensor = model.generate(**inputs, **lengths, do_sample=False, logits_processor=[note_time])
    rate = len(tokens) * (new_tokens - 1) / (times[-1] - times[1])
    print(f"{name:>8}: first token in {times[1] - times[0]:.2f} s, then {rate:.1f} tokens per second")
    return tokens[:, -new_tokens:]


def main() -> None:
    arguments = parse_arguments()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = arguments.prompt or list(PROMPTS)
    ids = tokenizer(prompts)["input_ids"]
    if arguments.prompt_tokens:
        ids = [
            list(itertools.islice(itertools.cycle(row[::-1]), arguments.prompt_tokens))[::-1] for row in ids
        ]
    needed, limit = max(map(len, ids)) + arguments.new_tokens, model.config.max_position_embeddings
    if needed > limit:
        raise SystemExit(
            f"The prompt and the new tokens make {needed}, but this model takes at most {limit}."
        )
    inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt")

    model.generate(
        inputs["input_ids"][:, -1:], attention_mask=torch.ones(len(ids), 1), max_new_tokens=2
    )  # warm-up
    stock = generate("stock", model, inputs, arguments.new_tokens)
    attnkit.hf.enable(model, kv_dtype=torch.int8 if arguments.int8_cache else None)
    ours = generate("attnkit", model, inputs, arguments.new_tokens)
    print(f"{int((ours == stock).all(1).sum())} of {len(ours)} sequences have the same tokens as stock\n")
    for prompt, text in zip(prompts, tokenizer.batch_decode(ours), strict=True):
        print(f"{prompt!r} -> {text!r}")


if __name__ == "__main__":
    main()
