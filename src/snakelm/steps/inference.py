"""The inference step: text from the exported model."""

from functools import partial

from snakelm.config import RunConfig, RunFolder
from snakelm.console import say
from snakelm.data.store import DataStore
from snakelm.infer.generate import describe_speed, generate
from snakelm.launch.ranks import current_rank
from snakelm.tracking.events import log_step


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    job = partial(
        generate,
        folder.model,
        run.inference,
        gemm_profile=folder.gemm_profile,
        device=run.train.device,
        shared_folder=folder.root,
    )
    if current_rank().index > 0:  # under an outside launcher, rank 0 speaks for all
        job()
        return
    with log_step(folder.events("inference"), tags=run.inference.model_dump()) as log:
        generated = job()
        generated.write(folder.generation)
        log.metrics["prefill_ms"] = generated.prefill_ms
        log.metrics["new_tokens"] = sum(len(sample.completion_ids) for sample in generated.samples)
        if generated.decode_tokens_per_second is not None:
            log.metrics["decode_tokens_per_second"] = generated.decode_tokens_per_second
    say(describe_speed(generated))
