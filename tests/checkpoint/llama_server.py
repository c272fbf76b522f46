"""llama.cpp's server on loopback, as the oracle for GGUF files."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import requests
import torch
from helpers import wait_until

from snakelm.config.paths import shipped_project

# Without flash attention and with an fp32 KV cache, it rounds only GELU to 16 bits.
OPTIONS = "--flash-attn off -ctk f32 -ctv f32 --device none --fit off --threads 1 --parallel 1"
OPTIONS += " --threads-http 1 --ctx-size 256 --no-warmup --no-webui --offline --host 127.0.0.1"


class Server:
    def __init__(self, port):
        self._address, self._session = f"http://127.0.0.1:{port}", requests.Session()
        self._session.trust_env = False  # no proxy
        self._session.headers["Connection"] = "close"

    def is_ready(self):
        with suppress(requests.ConnectionError):
            return self._session.get(f"{self._address}/health", timeout=60).ok

    def ask(self, path, **question):
        answer = self._session.post(f"{self._address}/{path}", json=question, timeout=300)
        assert answer.ok, answer.text
        return answer.json()

    def encode(self, text, as_prompt=False):
        return self.ask("tokenize", content=text, add_special=as_prompt)["tokens"]

    def greedy(self, ids, count, **options):
        options |= {"temperature": 0, "return_tokens": True, "cache_prompt": False}
        return self.ask("completion", prompt=ids, n_predict=count, **options)

    def log_probabilities(self, ids, vocab_size):
        """It reports them only with a token that is a whole character, such as the first."""
        answer = self.greedy(ids, 1, n_probs=vocab_size, logit_bias=[[0, 1000]])
        listed = answer["completion_probabilities"][0]["top_logprobs"]
        return torch.tensor([each["logprob"] for each in sorted(listed, key=lambda e: e["id"])])


@contextmanager
def serving(file):
    path = f"{shipped_project() / '.venv-llama/bin'}{os.pathsep}{os.environ['PATH']}"
    program = shutil.which("llama-server", path=path)
    assert program, "these tests need llama.cpp: run `make .venv-llama/installed`"
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command, log = [program, "--model", file, "--port", str(port)], file.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen([*command, *OPTIONS.split()], stdout=output, stderr=output) as process,
    ):
        try:
            server = Server(port)
            wait_until(lambda: process.poll() is not None or server.is_ready())
            assert process.poll() is None, log.read_text(errors="replace")[-2000:]
            yield server
        finally:
            process.kill()
