"""llama.cpp through its C API. For each token, Python makes the two calls that its programs do."""

import ctypes
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from engines import SAMPLING, Engine, Job, Rows, Watch, losses_of

from snakelm.checkpoint.convert import convert

CONTEXT = 512
# Flash attention, and the KV cache's type. The first rounds least.
SETTINGS = [(False, "F32"), (False, "F16"), (True, "F16")]
TRIAL_TOKENS = 16


def gguf_file(api: Any, model: Path, scratch: Path, kind: str) -> Path:
    """Our conversion in fp32, and any other kind as llama.cpp's own quantiser makes it of that."""
    exact, file = scratch / "f32.gguf", scratch / f"{kind}.gguf"
    if not exact.exists():
        convert(model, exact, "gguf", dtype="fp32")
    if not file.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        options.nthread = torch.get_num_threads()
        if api.llama_model_quantize(bytes(exact), bytes(file), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot make {file}")
    return file


class LlamaCpp(Engine):
    """It tries each of its settings, and keeps the fastest for prefill and for sampling."""

    title = "llama.cpp"

    def __init__(self, model: Path, scratch: Path, weights: str, job: Job) -> None:
        import llama_cpp as api

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        api.llama_backend_init()
        self._api, options = api, api.llama_model_default_params()
        options.load_mode = api.LLAMA_LOAD_MODE_NONE  # a mapped file would get no huge pages
        file = gguf_file(api, model, scratch, weights)
        if not (loaded := api.llama_model_load_from_file(bytes(file), options)):
            raise RuntimeError(f"llama.cpp cannot load {file}")
        self.weight_bytes = api.llama_model_size(loaded)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(loaded))
        self._greedy = self._chain(api.llama_sampler_init_greedy())
        self._sampler = self._chain(
            api.llama_sampler_init_top_k(SAMPLING["top_k"]),
            api.llama_sampler_init_temp(SAMPLING["temperature"]),
            api.llama_sampler_init_top_p(SAMPLING["top_p"], 1),
            api.llama_sampler_init_dist(0),
        )
        contexts = [self._context(loaded, *each) for each in SETTINGS]
        trial = Job(job.prompts[:1], min(TRIAL_TOKENS, job.new_tokens), greedy=False)
        seconds = np.min([[self._try(each, trial) for each in contexts] for _ in range(2)], 0)
        self._exact = contexts[0]
        self._for_prefill, self._for_sampling = (contexts[n] for n in seconds.argmin(0))

    def _chain(self, *samplers: Any) -> Any:
        chain = self._api.llama_sampler_chain_init(self._api.llama_sampler_chain_default_params())
        for sampler in samplers:
            self._api.llama_sampler_chain_add(chain, sampler)
        return chain

    def _context(self, model: Any, flash: bool, cache_type: str) -> Any:
        options = self._api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = CONTEXT
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash)
        options.type_k = options.type_v = getattr(self._api, f"GGML_TYPE_{cache_type}")
        return self._api.llama_init_from_model(model, options)

    def _try(self, context: Any, job: Job) -> tuple[float, float]:
        """The seconds of the prefill, and of a typical step."""
        times = [time.perf_counter()]
        self._generate(context, job, lambda _: times.append(time.perf_counter()))
        prefill, *steps = np.diff(times)
        return prefill, np.median(steps)

    def complete(self, job: Job, watch: Watch) -> Rows:
        context = self._exact if job.greedy else self._for_sampling
        return [self._generate(self._for_prefill if job.new_tokens == 1 else context, job, watch)]

    def _generate(self, context: Any, job: Job, watch: Watch) -> list[int]:
        api, (prompt,), tokens = self._api, job.prompts, []
        sampler, last = self._greedy if job.greedy else self._sampler, (api.llama_token * 1)()
        batch, step = self._start(context, prompt), api.llama_batch_get_one(last, 1)
        for count in range(1, job.new_tokens + 1):
            self._decode(context, batch)
            last[0] = api.llama_sampler_sample(sampler, context, -1)
            tokens.append(last[0])
            watch(count)
            batch = step
        return tokens

    def losses(self, window: list[int]) -> list[float]:
        context, rows = self._for_prefill, len(window) - 1
        batch = self._start(context, window[:-1])
        batch.logits = (ctypes.c_int8 * rows)(*[1] * rows)
        self._decode(context, batch)
        logits = self._api.llama_get_logits(context)
        return losses_of(
            torch.tensor(np.ctypeslib.as_array(logits, (rows, self._vocab_size))), window
        )

    def _start(self, context: Any, ids: list[int]) -> Any:
        """The batch of a new text."""
        api = self._api
        api.llama_memory_clear(api.llama_get_memory(context), False)
        self._ids = (api.llama_token * len(ids))(*ids)  # the batch only points to them
        return api.llama_batch_get_one(self._ids, len(ids))

    def _decode(self, context: Any, batch: Any) -> None:
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}. Its context has {CONTEXT} tokens")
