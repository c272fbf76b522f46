"""`snakelm serve` as users start it."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import requests
from helpers import SNAKELM, wait_until
from prometheus_client.parser import text_string_to_metric_families

KEY = "the-key"


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        wait_until(lambda: "Serving" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.address = re.search(r"Serving .* at (http://\S+)/v1", self.log)[1]
        self.key = key or re.search(r"API key: (\S+)", self.log)[1]
        self.headers = {"Authorization": f"Bearer {self.key}"}
        self.client = openai.OpenAI(base_url=f"{self.address}/v1", api_key=self.key, max_retries=0)
        self.name = self.client.models.list().data[0].id

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path="completions", **options):
        return requests.post(
            f"{self.address}/v1/{path}", headers=self.headers, timeout=90, **options
        )

    def complete(self, prompt, **keys):
        return self.client.completions.create(model=self.name, prompt=prompt, **keys)

    def chat(self, messages, **keys):
        return self.client.chat.completions.create(model=self.name, messages=messages, **keys)

    def metrics(self):
        text = requests.get(f"{self.address}/metrics", headers=self.headers, timeout=90).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {s.name.removeprefix("snakelm_"): s.value for s in samples}

    def is_idle(self):
        seen = self.metrics()
        has_no_work = seen["running"] == seen["waiting"] == 0
        return has_no_work and seen["kv_cache_free_tokens"] == seen["kv_cache_tokens"]


@contextmanager
def serving(model, *flags, key=KEY):
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        command = [*SNAKELM, "serve", str(model), "--port=0", *map(str, flags)]
        variables = os.environ | {"SNAKELM_API_KEY": key}
        with subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:
            try:
                yield Server(process, Path(log.name), key)
            finally:
                process.kill()
