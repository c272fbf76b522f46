"""Taking a step's micro-batches through a rank's stages on a pipeline schedule."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from snakelm.models.layers import Stage
from snakelm.parallel.hooks import time_stage
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.runners import MicroBatch


class Pipeline:
    """For a model in several stages. `stages` are this rank's, by their place in the pipeline."""

    def __init__(
        self,
        stages: dict[int, Stage],
        mesh: Mesh,
        micro_batches: int,
        tokens: Tensor,  # examples, for their shape and type
        hidden: Tensor,
    ) -> None:
        self.mesh = mesh
        self.is_first = any(stage.is_first for stage in stages.values())
        self.is_last = any(stage.is_last for stage in stages.values())
        self.waiting: dict[nn.Module, deque[dict[str, Any]]] = {}
        self.losses: list[Tensor] = []
        loss = hidden.new_empty((), dtype=torch.float32)
        wrapped = []
        for index, stage in stages.items():
            stage.register_forward_pre_hook(self._add_keywords, prepend=True, with_kwargs=True)
            self.waiting[stage] = deque()
            if stage.is_last:
                stage.register_forward_hook(lambda _, __, out: self.losses.append(out.detach()))
            wrapped.append(
                PipelineStage(
                    stage,
                    index,
                    mesh.layout.stages,
                    mesh.device,
                    # Given the shapes, a stage makes no trial pass to learn them.
                    input_args=tokens if stage.is_first else hidden,
                    output_args=loss if stage.is_last else hidden,
                    group=mesh.pipeline.get_group(),
                )
            )
            time_stage(wrapped[-1], mesh.clock)

        # The last stage returns the loss itself, and its scale already covers the whole batch.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._new_schedule: Callable[[], Any]
        if len(wrapped) == 1 and micro_batches >= mesh.layout.stages:
            self._new_schedule = partial(Schedule1F1B, wrapped[0], micro_batches, **options)
        else:  # this one also takes fewer micro-batches than there are stages
            self._new_schedule = partial(
                ScheduleInterleaved1F1B, [*wrapped], micro_batches, **options
            )
        self.schedule = self._new_schedule()
        self._began_with_eval: bool | None = None  # None until the schedule's first call

    def _add_keywords(self, stage: nn.Module, args: Any, _: Any) -> tuple[Any, dict[str, Any]]:
        """A schedule can split only tensors, and a seed on the device would stall it to be read.

        But every schedule gives a stage its micro-batches in order.
        """
        return args, self.waiting[stage].popleft()

    def _schedule_method(self, trains: bool) -> Any:
        """In PyTorch 2.10, a schedule whose first call is `eval` is never set up for gradients."""
        if self._began_with_eval is None:
            self._began_with_eval = not trains
        if trains and self._began_with_eval:
            self.schedule, self._began_with_eval = self._new_schedule(), False
        return self.schedule.step if trains else self.schedule.eval

    def run(self, batches: Sequence[MicroBatch], loss_scale: float) -> list[Tensor]:
        for queue in self.waiting.values():
            queue.extend(batch.keywords(loss_scale) for batch in batches)
        self.losses = []
        inputs = [torch.cat([batch.tokens for batch in batches])] if self.is_first else []
        unused_target = torch.empty(len(batches)) if self.is_last else None
        run = self._schedule_method(trains=torch.is_grad_enabled())
        with self.mesh.clock.span("pipeline_idle"):  # the bubble: all but the stages' own spans
            run(*inputs, target=unused_target, return_outputs=False)
            # Late stages finish first. Their wait would otherwise pass for communication.
            drained = torch.zeros(1, device=self.mesh.device)
            dist.all_reduce(drained, group=self.mesh.pipeline.get_group())
        return self.losses
