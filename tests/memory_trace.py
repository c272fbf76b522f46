"""One rank of the real training code on fake tensors, which have sizes and no values."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage, schedules
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.tensor_memory import following_storages, random_examples
from snakelm.config import ParallelConfig
from snakelm.hardware.device import DTYPES
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.native import library
from snakelm.models.layers import Stage
from snakelm.models.weights import InitialWeights
from snakelm.parallel.context import own_tokens
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import ShardedModel
from snakelm.parallel.runners import MicroBatch
from snakelm.train.trainer import make_optimizer


def agreed(*_, **__):
    return np.ones(())


def reach_without_values(mask, rows, keys):
    """A context may be as long as the sample."""
    return min(rows.stop, keys) if mask.causal and mask.context is None else keys


def routing(run, load):
    """A step reads only numbers of rows: those sent to and by each rank, or each expert's."""
    tokens = run.micro_batch_size * run.model.seq_length // run.parallel.context

    def tolist(sizes):
        each = np.full(sizes.shape, tokens * run.model.experts_per_token // sizes.shape[-1])
        return (each * [[1], [load]] if sizes.dim() == 2 else each * load).tolist()

    return patch.object(FakeTensor, "tolist", tolist) if run.model.routed_experts else nullcontext()


class Transfer:
    """A real process group's handle keeps its tensors alive, and the fake one's does not."""

    def __init__(self, operations):
        self.operations = operations

    def wait(self):
        pass


@contextmanager
def fake_mesh(layout, pipeline_rank):
    rank, store = pipeline_rank * layout.ranks // layout.pipeline, FakeStore()
    dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=store)
    try:
        # No other rank is there to name its host, or to agree that the stages' shapes are known.
        with (
            patch("snakelm.parallel.mesh.check_tensor_groups"),
            patch.object(PipelineStage, "_warmup_backward_result", agreed, create=True),
            patch.object(schedules, "_batch_p2p", lambda operations, **_: [Transfer(operations)]),
        ):
            yield Mesh(layout, torch.device("cpu"), store)
    finally:
        dist.destroy_process_group()


def trace_training(
    run, architecture, precision, attention, pipeline_rank=0, grouped_matmul=False, load=1
):
    """The peak bytes in tensors during a step. The rank gets `load` times its share of rows."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def to_fake(stage, device):  # FSDP2 shards on the meta device, outside the mode
        with fake:
            return torch.nn.Module.to_empty(stage, device=device)

    with fake_mesh(run.parallel, pipeline_rank) as mesh:
        with patch.object(Stage, "to_empty", to_fake):
            model = ShardedModel(
                architecture, run, mesh, DTYPES[precision], attention, grouped_matmul=grouped_matmul
            )
        examples = random_examples(architecture, range(run.micro_batch_size))
        examples = own_tokens(examples, 0, run.parallel.context)
        examples = {key: torch.from_numpy(values) for key, values in examples.items()}
        if run.train.document_masks:
            examples["starts"] = torch.zeros(run.micro_batch_size, run.model.seq_length).long()
        # The kernels in C fill tensors that they are given, and a fake one has no memory.
        with fake, patch.object(library, "call", lambda *_: None), following_storages() as storages:
            optimizer = make_optimizer(model, run.train, precision)
            for shard in model.shards:
                storages.follow(shard.values)
            batches = []
            for seed in range(run.micro_batches):
                parts = {key: values.clone() for key, values in examples.items()}
                batches.append(MicroBatch(parts.pop("tokens"), parts.pop("labels"), seed, parts))
            with patch.object(AttentionMask, "reach", reach_without_values), routing(run, load):
                model.backward(batches, 1.0)
            optimizer.update(1e-3, 1.0, 0)
    return storages.peak


def trace_generation(run, architecture, precision, prompts):
    """The peak bytes in the first rank's tensors, which are real, and its kind of attention."""
    settings = run.inference
    with fake_mesh(ParallelConfig(tensor=settings.tensor), 0) as mesh:
        source, workload = InitialWeights(architecture, 0), Workload.of(prompts, 1)
        model = load_model(
            source, workload, mesh.device, precision, (), mesh.tensor, None, settings.quantize
        )
        with following_storages() as storages:
            decoder = Decoder(model, settings, LogitsProcessors(architecture.prompting(None)))
            for parameter in model.stage.parameters():
                storages.follow(parameter)
            decoder.complete(prompts)
    return storages.peak, model.attention
