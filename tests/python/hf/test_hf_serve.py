"""`attnkit serve`, with OpenAI's client, on 127.0.0.1."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import torch
from tiny_models import VOCABULARY, tiny_config
from transformers import AutoModelForCausalLM, BloomConfig, PreTrainedTokenizerFast

from attnkit._tools.cli import main

NEW_TOKENS = 20
CHATS = [[{"role": "user", "content": " ".join(f"w{3 + i * 7 % 90}" for i in range(n))}] for n in (3, 40, 17)]

# The `attnkit` script, watched. A spawned process runs its parent's script too, so the models' are watched.
WATCHED_COMMAND = """
import sys

def stay_local(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):  # a path joins its own processes
        host = arguments[1][0]
    else:
        host = arguments[0] if event == "socket.getaddrinfo" else "127.0.0.1"
    if host != "127.0.0.1":
        print("tried to contact", host, flush=True)
        raise OSError("this server has to stay on 127.0.0.1")

sys.addaudithook(stay_local)

import attnkit
from attnkit import _core
from attnkit._tools.cli import main

def paged_attention(query, *, kernel=attnkit.paged_attention, **arguments):
    print(f"a kernel attended for {len(query)} tokens", flush=True)
    return kernel(query, **arguments)

def decode_attend(*arguments, kernel=_core.decode_attend):
    print("a kernel attended for 1 tokens", flush=True)
    return kernel(*arguments)

attnkit.paged_attention, _core.decode_attend = paged_attention, decode_attend

if __name__ == "__main__":
    sys.exit(main())
"""


class SavedModel:
    """A random model in a folder. Each token is a word, so equal texts are equal tokens."""

    def __init__(self, folder, config):
        vocabulary = {f"w{token}": token for token in range(VOCABULARY)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        template = "{% for message in messages %}w1 {{ message.content }} {% endfor %}w2"
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
        torch.manual_seed(0)
        self.stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        self.name = str(folder)
        self.stock.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def stock_answer(self, chat):
        inputs = self.tokenizer.apply_chat_template(chat, return_tensors="pt")
        tokens = self.stock.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return self.tokenizer.decode(tokens[0, -NEW_TOKENS:])


class Server:
    def __init__(self, folder, *arguments):
        (script := folder / "command.py").write_text(WATCHED_COMMAND)
        self._log = folder / "log"
        command = [sys.executable, script, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
        environment = os.environ | {"HF_HOME": str(folder), "OMP_NUM_THREADS": "1"}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def log(self):
        return self._log.read_text()

    def answer(self, model, chat, stream=False):
        deadline = time.monotonic() + 600
        while not (started := re.search(r"running on (http://127\.0\.0\.1:\d+) ", self.log())):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.1)
        no_proxy = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=f"{started[1]}/v1", api_key="none", max_retries=0, http_client=no_proxy
        ) as client:
            reply = client.chat.completions.create(
                model=model.name, messages=chat, max_tokens=NEW_TOKENS, temperature=0, stream=stream
            )
            if stream:
                return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
            return reply.choices[0].message.content

    def tokens_attended(self):
        return sum(map(int, re.findall(r"a kernel attended for (\d+) tokens", self.log())))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return SavedModel(tmp_path_factory.mktemp("llama"), tiny_config("llama"))


@pytest.fixture(scope="module")
def servers(llama, tmp_path_factory):
    """Both start at once, as imports take most of their time. The first loads what a request names."""
    batching = [llama.name, "--continuous-batching", "--cb-num-blocks", "32", "--cb-max-batch-tokens", "32"]
    started = {
        "one at a time": Server(tmp_path_factory.mktemp("server")),
        "continuous batching": Server(tmp_path_factory.mktemp("server"), *batching),
    }
    yield started
    for server in started.values():
        server.process.terminate()
    for server in started.values():
        try:
            server.process.wait(60)
        finally:
            server.process.kill()  # its models' processes end with it


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["one at a time", "continuous batching"])
def test_a_client_gets_stock_tokens_from_attnkits_kernels(servers, llama, mode, stream):
    server = servers[mode]
    before = server.tokens_attended()
    with ThreadPoolExecutor() as clients:
        answers = list(clients.map(lambda chat: server.answer(llama, chat, stream), CHATS))
    assert answers == [llama.stock_answer(chat) for chat in CHATS]

    # Every token but an answer's last goes through every layer.
    tokens = sum(len(llama.tokenizer.apply_chat_template(x)["input_ids"]) + NEW_TOKENS - 1 for x in CHATS)
    assert server.tokens_attended() - before >= tokens * llama.stock.config.num_hidden_layers
    assert len(re.findall(rf"{re.escape(llama.name)}\S* runs on attnkit", server.log())) == 1
    assert "tried to contact" not in server.log()


def test_a_client_is_told_why_a_model_is_refused_and_the_server_goes_on(servers, llama, tmp_path):
    server = servers["one at a time"]
    bloom = SavedModel(tmp_path, BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2))
    with pytest.raises(openai.BadRequestError) as refused:
        server.answer(bloom, CHATS[0])
    assert re.search("cannot run on attnkit: .* bloom, but needs", refused.value.response.json()["detail"])
    assert server.answer(llama, CHATS[0]) == llama.stock_answer(CHATS[0])


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The message with which the command ends, before it would serve."""
    monkeypatch.setattr("transformers.cli.serve.Serve.run", lambda self: pytest.fail("the server started"))

    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(["serve", *arguments])
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--attn-implementation sdpa", "attnkit serve: --attn-implementation is sdpa, but"),
        ("model --attn-implementation=attnkit", "attnkit serve: --attn-implementation is attnkit, but"),
        ("--device cuda:0", "attnkit serve: --device is cuda:0, but needs to be cpu"),
        ("--colour", "No such option"),
    ],
)
def test_a_flag_is_refused_by_name(refusal, arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize("package", ["accelerate", "uvicorn", "typer"])
def test_a_missing_package_is_named_with_its_extra(refusal, monkeypatch, package):
    monkeypatch.delitem(sys.modules, "attnkit._tools.serve", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    assert refusal() == f"attnkit serve: it needs {package}: pip install 'attnkit[serve]'\n"


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_the_help_is_transformers_own(capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", flag])
    output = capsys.readouterr().out
    assert "Usage: attnkit serve" in output
    assert "--continuous-batching" in output
