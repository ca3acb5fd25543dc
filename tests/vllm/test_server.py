"""``vllm serve`` as users start it, with its engine and its worker in processes of their own."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import openai
import pytest
import torch
from engines import SMOL, log_probabilities
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["Name three rivers.", "Count from one to fifty in words.", "Why is the sky blue?"]
NEW_TOKENS = 12


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return answer.read().decode()


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", SMOL, "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=2048", "--max-num-batched-tokens=64"]
    command += [
        "--max-num-seqs=4",
        "--kv-cache-memory-bytes=256M",
        '--kernel-config={"enable_jit_warmup":false}',
    ]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    log, url = tmp_path / "log", f"http://127.0.0.1:{port}"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield url, log
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def ask(client, question, cancel_after=None):
    stream = await client.chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=NEW_TOKENS if cancel_after is None else 1900,
        stream=True,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    tokens = []
    async with stream:
        async for chunk in stream:
            tokens += getattr(chunk.choices[0], "token_ids", None) or []
            if cancel_after is not None and len(tokens) >= cancel_after:
                break
    return tokens


async def ask_all(url):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=http) as client:
        cancelled = ask(client, "Tell a long story.", cancel_after=3)
        _, *answers = await asyncio.gather(cancelled, *(ask(client, question) for question in QUESTIONS))
        return [*answers, await ask(client, QUESTIONS[0])]


@pytest.mark.slow
def test_concurrent_streams_are_right_although_one_is_cancelled(server):
    url, log = server
    answers = asyncio.run(ask_all(url))
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for question, tokens in zip([*QUESTIONS, QUESTIONS[0]], answers, strict=True):
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        assert len(tokens) == NEW_TOKENS
        assert tokens == log_probabilities(model, chat["input_ids"], tokens).argmax(-1).tolist()
    assert "Attention runs on attnkit" in log.read_text()
    running = [
        line for line in get(f"{url}/metrics").splitlines() if line.startswith("vllm:num_requests_running")
    ]
    assert [float(line.split()[-1]) for line in running] == [0]
