"""Run folders written by hand, as the steps would leave them."""

import time

from snakelm.checkpoint.trained import Trained
from snakelm.config import RunFolder, dump_run, parse_run
from snakelm.core.events import encode_event, log_step, read_events
from snakelm.data.store import DataStore
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.generated import Generated
from snakelm.steps.report import run_step

RUN = parse_run(
    {"model": {"layers": 12, "hidden_size": 768, "heads": 12}, "data": {"dataset": "sotu"}}
)
GPT2_FLOPS = 212_902_871_040
BATCH = 16
TAGS = {
    "layout": "DP 4 x TP 1 x PP 1, ZeRO-0",
    "device_name": "Z200SM_71",
    "device_type": "hip",
    "ranks": 4,
    "hosts": 1,
    "precision": "fp16",
    "global_batch_size": BATCH,
    "micro_batch_size": 4,
    "resumed_from": 0,
}


class WrittenRun:
    def __init__(self, root, name="demo"):
        self.folder = RunFolder(root / "results" / name)
        self.store = DataStore(root / "data")
        self.shared = self.store.events(RUN)
        self.folder.events("pretrain").parent.mkdir(parents=True, exist_ok=True)
        self.folder.config.write_text(dump_run(RUN))

    def emit(self, event, **fields):
        with self.folder.events("pretrain").open("ab") as stream:
            stream.write(encode_event({"version": 1, "time": time.time(), "event": event} | fields))

    def prepare_data(self):
        for path in self.shared.values():
            with log_step(path, {"source": "sotu"}) as log:
                log.metrics["bytes"] = 1000

    def start(self, params=None, **tags):
        tags = TAGS | {"parallel.data": tags.get("ranks", TAGS["ranks"])} | tags
        self.emit("start", params=params or {"model.layers": 12}, tags=tags)

    def steps(self, first, last, rate=129.55, **fields):
        for step in range(first, last + 1):
            usual = {"loss": 10 / step, "lr": 1e-3, "grad_norm": 1.0, "samples_per_second": rate}
            timing = {"data_seconds": 0.01, "compute_seconds": BATCH / rate, "warmup": False}
            self.emit("step", step=step, **usual | timing | fields)

    def end(self, status="finished", **fields):
        self.emit("end", **{"status": status, "seconds": 60.0, "metrics": {}} | fields)

    def lose_steps_after(self, checkpoint):
        path = self.folder.events("pretrain")
        events = read_events(path)
        for event in events:
            step = event.get("step", event.get("after_step", 0))
            if event["event"] in ("step", "validation") and step > checkpoint:
                event["event"] = "lost"
        path.write_bytes(b"".join(map(encode_event, events)))

    def measured_steps(self, steps, rate, ranks=4, probe=1.3, memory=0.7, parts=None, **fields):
        """With all that the ranks measure. `parts` are shares of a step without its data."""
        seconds = BATCH / rate
        shares = {"communication": 0.08, "pipeline_idle": 0, "optimizer": 0.04} | (parts or {})
        shares["compute"] = 1 - sum(shares.values())
        usual = {
            "data_seconds": seconds / 50,
            "parts": {"data": seconds / 50}
            | {part: share * seconds for part, share in shares.items()},
            "rank_seconds": [0.9 * seconds] * ranks,
        }
        self.emit(
            "basis",
            setup_seconds=5.0,
            flops_per_sample_causal=198_407_356_416,
            flops_per_sample_6n=6 * 124_475_904 * 1024,
            hardware_flops_per_sample=GPT2_FLOPS,
            tokens_per_sample=1024,
            stage_flops=fields.pop("stage_flops", [GPT2_FLOPS // 3]),
            rank_hosts=[f"node{rank // 4}" for rank in range(ranks)],
            **fields.pop("basis", {}),
        )
        self.steps(1, steps, rate, **usual | fields)
        self.emit("probe", forward_seconds=seconds / 3 / probe)
        self.emit("memory", peak_bytes=[int(memory * 2**34)] * ranks, total_bytes=[2**34] * ranks)

    def train(self, steps=10, rate=129.55, measured=False, **tags):
        """Without `measured`, the events have only what a step cannot go without."""
        self.start(**tags)
        if measured:
            self.measured_steps(steps, rate, (TAGS | tags)["ranks"])
        else:
            self.steps(1, steps, rate)
        self.emit("validation", after_step=steps, val_loss=5.5, seconds=1.0)
        self.end()
        self.record_training(steps)

    def record_training(self, steps, **changes):
        usual = {"final_loss": 5.25, "val_loss": 5.5, "unigram_val_loss": 6.75}
        Trained(
            steps=steps,
            checkpoint="last",
            parameters=124_475_904,
            flops_per_sample=GPT2_FLOPS,
            provenance={"torch": "2.10.0"},
            **usual | changes,
        ).write(self.folder.trained)

    def profile(self, device_name="Z200SM_71", **ceilings):
        product = {"name": "qkv", "m": 2, "k": 768, "n": 2304, "winner": "transposed"}
        with log_step(self.folder.events("gemm_profile")):
            GemmProfile(
                device_name=device_name,
                torch_version="2.10.0",
                dtype="fp32",
                products=[product | {"milliseconds": {"linear": 0.05, "transposed": 0.03}}],
                ceiling_flops=ceilings,
                memory_bytes_per_second=7e11,
            ).write(self.folder.gemm_profile)

    def generate(self, prompt="The Congress", completion=" shall meet."):
        sample = {"prompt": prompt, "completion": completion}
        with log_step(self.folder.events("inference"), {"prompts": [prompt]}):
            Generated(
                samples=[sample | {"prompt_ids": [1], "completion_ids": [2]}],
                prefill_ms=12.5,
                decode_tokens_per_second=340.0,
                device_name="Z200SM_71",
                dtype="fp16",
                tensor=2,
                gemm_methods={"qkv": "transposed"},
            ).write(self.folder.generation)

    def report(self, run=RUN):
        run_step(run, self.folder, self.store)

    def finish(self):
        """The four steps after training."""
        with log_step(self.folder.events("convert")):
            self.folder.model.mkdir(exist_ok=True)
        self.profile(fp16=1.5e13)
        self.generate()
        self.report()
