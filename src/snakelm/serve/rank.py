"""What each rank of a server does. The first also speaks HTTP, in a thread of its own."""

import asyncio
import os
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
import uvicorn

from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.core.network import is_loopback, listen
from snakelm.core.ranks import current_rank, host_name
from snakelm.core.stop import catch_stop_signals, stop_requested
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.decoding import make_pruner
from snakelm.infer.engine import Engine
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.graph import probe_graph
from snakelm.infer.loading import LoadedModel
from snakelm.infer.sampling import Sampling
from snakelm.infer.scheduler import Scheduler
from snakelm.infer.session import explain_full_memory, load_on_rank, open_ranks
from snakelm.parallel.mesh import Mesh
from snakelm.serve import limits
from snakelm.serve.app import App
from snakelm.serve.served import CPU_CACHE_TOKENS, READY, Served
from snakelm.serve.worker import Worker

# Tokens of prompts in a step. Running requests wait that long for their next token.
_CPU_CHUNK, _CHUNK = 256, 2048
_CACHE_SHARE = 0.5  # of the free memory, at most
_FAILING_SECONDS = 2  # for clients to be told
_USUAL_ANSWER = 256  # tokens, for the choice of matmul methods


def serve_on_rank(served: Served, profile: GemmProfile | None, new_key: bool) -> None:
    options, settings = served.options, served.settings
    with ExitStack() as stack:
        if is_first := current_rank().index == 0:  # before the weights take minutes to load
            listener = stack.enter_context(listen(options.host, options.port))
        mesh = stack.enter_context(open_ranks(settings, options.device, Path()))
        chunk = _CPU_CHUNK if mesh.device.type == "cpu" else _CHUNK
        workload = Workload(1, chunk, _USUAL_ANSWER, settings.batch_size)
        model = load_on_rank(served.found, settings, workload, mesh, profile)
        remedy = "Lower --kv-cache-tokens or --batch-size."
        stack.enter_context(explain_full_memory("the KV cache and the batch", remedy))
        pruner = make_pruner(model, served.processors(False, ignores_end=True).never)
        scheduler = Scheduler(_cache_tokens(served, model, mesh), settings.batch_size, chunk)
        uses_graph = settings.graph and not model.why_eager
        uses_graph = uses_graph and probe_graph(model.device, model.dtype, model.tensor_group)
        _warm_up(served, engine := Engine(model, scheduler, uses_graph))
        worker = Worker(served, mesh, engine, pruner)
        stack.enter_context(catch_stop_signals())
        if is_first:
            if model.why_eager:
                say(f"Steps run without a CUDA graph, since {model.why_eager}.", "detail")
            _announce(served, listener, scheduler, new_key)
            _serve(served, worker, listener)
        else:
            worker.run(lambda _: None, lambda: True)


def _warm_up(served: Served, engine: Engine) -> None:
    """This also makes the KV cache, so a lack of memory shows before any request."""
    processors = served.processors(False, ignores_end=True)
    prefix = processors.prompting.prefix(processors.prompting.prepare([0, 0]))
    for _ in engine.run([Sampling(prefix, 2, served.settings, processors)]):
        pass
    engine.scheduler.slots.forget()


def _cache_tokens(served: Served, model: LoadedModel, mesh: Mesh) -> int:
    """The same on every rank."""
    if asked := served.options.kv_cache_tokens:
        return asked
    _warm_up(served, trial := Engine(model, Scheduler(16, 1)))
    longest = served.config.context_length
    longest += served.settings.max_new_tokens if served.config.has_encoder else 0
    wanted = 2 * served.settings.batch_size * longest  # the second half is for the prefix cache
    if model.device.type == "cpu":
        free = psutil.virtual_memory().available // current_rank().local_count
        wanted = min(wanted, max(CPU_CACHE_TOKENS, longest))
    else:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(model.device)[0]
    # A stage that holds only an encoder has no cache.
    return int(min(wanted, *mesh.gather(_CACHE_SHARE * free / max(1, trial.slot_bytes))))


def _announce(served: Served, listener: socket.socket, scheduler: Scheduler, new_key: bool) -> None:
    host, port = listener.getsockname()[:2]
    if new_key:
        say(f"API key: {served.options.key}")
    if not is_loopback(host):
        warn("other machines can reach this port, and neither the key nor the text is encrypted")
    if served.options.key is None:
        warn("without a key, every user of this machine can use the model")
    running, tokens = served.settings.batch_size, scheduler.slots.count
    say(f"Up to {running} choices run at a time, in a KV cache of {tokens:,} tokens.", "detail")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if login := os.environ.get("SLURM_SUBMIT_HOST"):
        tunnel = f"ssh -N -L 8000:{address} -J {login} {host_name()}"
        say(f"From your own machine, run `{tunnel}`, and use http://127.0.0.1:8000/v1")
    say(f"{READY} {served.name} at http://{address}/v1")


def _serve(served: Served, worker: Worker, listener: socket.socket) -> None:
    """Until the HTTP server has ended, which it does after its last response."""
    app, loop = App(served, worker), asyncio.new_event_loop()
    config = uvicorn.Config(
        app,
        interface="asgi3",
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=limits.DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    http = threading.Thread(
        target=loop.run_until_complete, args=[server.serve([listener])], daemon=True
    )

    def goes_on() -> bool:
        if not server.should_exit and stop_requested():
            say("Finishing the running requests. No new ones are taken.")
            server.should_exit = True
        return http.is_alive()

    http.start()
    try:
        worker.run(lambda updates: loop.call_soon_threadsafe(app.deliver, updates), goes_on)
    except Exception:
        loop.call_soon_threadsafe(app.fail)
        server.should_exit = True
        http.join(_FAILING_SECONDS)
        raise
    if not server.should_exit:
        raise UserError("the HTTP server has failed")
