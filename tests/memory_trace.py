"""One rank of the real training code on fake tensors, which have sizes and no values."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.tensor_memory import following_storages, random_examples
from snakelm.models.layers import Stage
from snakelm.parallel.device import DTYPES
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import ShardedModel
from snakelm.parallel.runners import MicroBatch
from snakelm.train.optimizer import ShardedAdamW


@contextmanager
def fake_mesh(layout, pipeline_rank):
    rank, store = pipeline_rank * layout.data * layout.tensor, FakeStore()
    dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=store)
    try:
        with patch("snakelm.parallel.mesh.check_tensor_groups"):  # no other rank names its host
            mesh = Mesh(layout, torch.device("cpu"), store)
        yield mesh
    finally:
        dist.destroy_process_group()


def trace_training(run, architecture, precision, attention, pipeline_rank=0):
    """The peak bytes in tensors during a step."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def to_fake(stage, device):  # FSDP2 shards on the meta device, outside the mode
        with fake:
            return torch.nn.Module.to_empty(stage, device=device)

    with fake_mesh(run.parallel, pipeline_rank) as mesh:
        with patch.object(Stage, "to_empty", to_fake):
            model = ShardedModel(architecture, run, mesh, DTYPES[precision], attention)
        examples = random_examples(architecture, range(run.micro_batch_size))
        examples = {key: torch.from_numpy(values) for key, values in examples.items()}
        with fake, following_storages() as storages:
            optimizer = ShardedAdamW(model.shards, run.train)
            for shard in model.shards:
                storages.follow(shard.values)
            batches = []
            for seed in range(run.micro_batches):
                parts = {key: values.clone() for key, values in examples.items()}
                batches.append(MicroBatch(parts.pop("tokens"), parts.pop("labels"), seed, parts))
            model.backward(batches, 1.0)
            optimizer.update(1e-3, 1.0, 0)
    return storages.peak
