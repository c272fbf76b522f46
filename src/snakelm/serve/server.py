"""Starting a server's ranks. This process needs no torch until it is one."""

from functools import partial
from typing import Any

from snakelm.core.stop import catch_stop_signals
from snakelm.infer.generate import profile_for
from snakelm.launch.torchrun import run_on_ranks
from snakelm.serve.served import Served


def serve(served: Served, new_key: bool) -> None:
    """Until SIGTERM, or a rank's failure. A `new_key` is printed."""
    job = partial(_on_rank, served, profile_for(served.found, served.options.gemm_profile), new_key)
    with catch_stop_signals():
        run_on_ranks(job, served.settings.ranks, ("snakelm.serve.rank", "snakelm.parallel.tensor"))


def _on_rank(*arguments: Any) -> None:
    from snakelm.serve.rank import serve_on_rank

    serve_on_rank(*arguments)
