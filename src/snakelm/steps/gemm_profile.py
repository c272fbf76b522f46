"""The gemm_profile step: the fastest method for each product, and the device's ceilings."""

import torch

from snakelm.checkpoint.detect import find_model
from snakelm.config import Precision, RunConfig, RunFolder
from snakelm.console import say
from snakelm.data.store import DataStore
from snakelm.data.tokenizer import Tokenizer
from snakelm.infer.loading import choose_dtype
from snakelm.infer.prompts import encode_prompts
from snakelm.launch.ranks import Rank
from snakelm.models import architecture_of
from snakelm.parallel.device import DTYPES, claim_device
from snakelm.perf.gemm_profile import profile_gemms
from snakelm.perf.gemm_shapes import Workload
from snakelm.tracking.events import log_step, read_events


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    settings = run.inference
    tags = settings.model_dump(include={"tensor", "dtype"})
    with log_step(folder.events("gemm_profile"), tags=tags) as log:
        config = find_model(folder.model).read_config()
        prompts = encode_prompts(settings.prompts, Tokenizer.load(folder.model))
        # Inference refuses an overlong prompt. Mending it must not need a new profile.
        prompts = [ids[: config.seq_length] for ids in prompts]
        device = claim_device(Rank(), run.train.device)
        if device.type == "cpu":  # take one rank's share of the cores
            torch.set_num_threads(max(1, torch.get_num_threads() // settings.tensor))
        profile = profile_gemms(
            architecture_of(config),
            settings.tensor,
            Workload.of(prompts, settings.max_new_tokens),
            device,
            choose_dtype(settings.dtype, device),
            other_ceilings=_training_precision(folder),
        )
        profile.write(folder.gemm_profile)
        log.metrics["shapes"] = len(profile.products)
        log.metrics["memory_gb_per_second"] = profile.memory_bytes_per_second / 1e9
        for precision, flops in profile.ceiling_flops.items():
            log.metrics[f"ceiling_gflops_{precision}"] = flops / 1e9
    ceilings = ", ".join(f"{f / 1e9:,.1f} GFLOP/s in {p}" for p, f in profile.ceiling_flops.items())
    say(
        f"timed {len(profile.products)} shapes; ceilings: {ceilings}, "
        f"{profile.memory_bytes_per_second / 1e9:,.1f} GB/s from memory"
    )


def _training_precision(folder: RunFolder) -> list[Precision]:
    """What `train.precision` came to, if this run trained. Its MFU may need that ceiling."""
    starts = [e for e in read_events(folder.events("pretrain")) if e["event"] == "start"]
    precision = starts[-1]["tags"].get("precision") if starts else None
    return [precision] if precision in DTYPES else []
