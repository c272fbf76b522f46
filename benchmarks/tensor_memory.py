"""The most bytes that training holds in tensors, seen by following every storage it makes."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import RunConfig
from snakelm.models import Architecture, architecture_of
from snakelm.models.architecture import Example
from snakelm.parallel.mesh import open_mesh
from snakelm.parallel.runners import MicroBatch
from snakelm.train.trainer import Trainer


class Storages(TorchDispatchMode):
    """It sees what operations return, and not the scratch space inside a kernel or a collective."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.held = self.peak = 0

    def follow(self, tensor: Any) -> None:
        if is_traceable_wrapper_subclass(tensor):
            for name in tensor.__tensor_flatten__()[0]:
                self.follow(getattr(tensor, name))
        elif isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = 0
                weakref.finalize(storage, self._forget, id(storage))
            self.resized(storage)

    def resized(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) in self._sizes:
            self.held += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()

    def _forget(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            self.follow(tensor)
        # Autograd adds gradients up in place, except while a dispatch mode is watching.
        if func is not torch.ops.aten.add.Tensor or torch.is_grad_enabled():
            self.peak = max(self.peak, self.held)
        return result


@contextmanager
def following_storages() -> Iterator[Storages]:
    storages, resize = Storages(), torch.UntypedStorage.resize_

    def resize_and_tell(storage: torch.UntypedStorage, size: int) -> None:  # as FSDP2 frees weights
        resize(storage, size)
        storages.resized(storage)

    with patch.object(torch.UntypedStorage, "resize_", resize_and_tell), storages:
        yield storages


def random_examples(architecture: Architecture, positions: range) -> Example:
    text = np.random.default_rng(positions.start).integers(2, 100, architecture.text_length)
    example = architecture.example(text, [positions.start])
    return {key: np.stack([values] * len(positions)) for key, values in example.items()}


def peak_tensor_bytes(trainer: Trainer, batches: Callable[[], Sequence[MicroBatch]]) -> int:
    """In two steps. An accelerator's allocator knows it, and on a CPU each storage is followed."""
    states = [t for s, moments in trainer.optimizer._states for t in (s.values, *moments.values())]
    if trainer.mesh.device.type == "cpu":
        with following_storages() as storages:
            for tensor in states:
                storages.follow(tensor)
            for _ in range(2):
                trainer.step(batches())
        return storages.peak
    trainer.step(batches())  # the BLAS library takes its workspaces, which are no tensors of ours
    gc.collect()
    own = [*states, *(shard.gradient for shard in trainer.optimizer.shards)]
    others = torch.cuda.memory_allocated() - sum(tensor.nbytes for tensor in own)
    del own
    torch.cuda.reset_peak_memory_stats()
    trainer.step(batches())
    return torch.cuda.max_memory_allocated() - others


def measure_tensor_memory(run: RunConfig) -> int:
    """The worst rank's peak in two real steps on the CPU. `model.vocab_size` must be set."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.json").write_text(run.model_dump_json())
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run(
            [*launcher, *meeting, f"--nproc-per-node={run.parallel.ranks}", __file__, folder],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            check=True,
        )
        return max(int(file.read_text()) for file in Path(folder).glob("*.peak"))


def _measure_own_rank(folder: Path) -> None:
    run = RunConfig.model_validate(json.loads((folder / "run.json").read_text()))
    architecture = architecture_of(run.model)
    with open_mesh(run.parallel, "cpu", folder) as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        for shard in trainer.model.shards:
            shard.values.normal_(0, 0.02)
        batches = partial(trainer.batches, partial(random_examples, architecture), 0)
        (folder / f"{mesh.rank}.peak").write_text(str(peak_tensor_bytes(trainer, batches)))


if __name__ == "__main__":
    _measure_own_rank(Path(sys.argv[1]))
