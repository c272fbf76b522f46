"""How ranks find each other, whoever started them."""

import hashlib
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.launch.ranks import Rank
from snakelm.launch.stop import SCRATCH_VARIABLE


def open_store(rank: Rank, shared_folder: Path, timeout: timedelta) -> dist.Store:
    if rank.count == 1:
        return dist.HashStore()
    if scratch := os.environ.get(SCRATCH_VARIABLE):
        return dist.FileStore(str(Path(scratch, "ranks")), rank.count)
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return next(dist.rendezvous("env://", rank.index, rank.count, timeout=timeout))[0]

    # srun and mpirun name no meeting point: rank 0 takes a free port and leaves a note.
    note = shared_folder / f".address-{hashlib.sha256(rank.launch_id.encode()).hexdigest()[:16]}"
    if rank.index > 0:
        host, port = _wait_for(note, timeout).split()
        store = dist.TCPStore(host, int(port), rank.count, timeout=timeout)
        store.set(f"arrived {rank.index}", "")
        return store
    own_name = "127.0.0.1" if rank.local_count == rank.count else socket.gethostname()
    host = os.environ.get("MASTER_ADDR", own_name)
    store = dist.TCPStore(host, 0, rank.count, True, timeout, wait_for_workers=False)
    write_text(note, f"{host} {store.port}")
    try:
        store.wait([f"arrived {index}" for index in range(1, rank.count)])
    finally:
        note.unlink()
    return store


def _wait_for(note: Path, timeout: timedelta) -> str:
    deadline = time.monotonic() + timeout.total_seconds()
    while not note.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"rank 0 left no address in {note.parent}. Use a folder that all nodes share, "
                "or set MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.1)
    return note.read_text()
