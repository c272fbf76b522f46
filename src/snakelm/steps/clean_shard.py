"""Apply the rules of `data.clean` to one shard, and hash its documents. `clean_corpus` decides."""

from snakelm.config import RunConfig, RunFolder
from snakelm.data.store import DataStore
from snakelm.data.tokens.shards import Shard
from snakelm.steps.clean_corpus import cleaning_inputs, cleaning_of
from snakelm.steps.registry import Step
from snakelm.steps.resources import Resources, as_long_as_allowed


def run_step(run: RunConfig, folder: RunFolder, store: DataStore, shard: str) -> None:
    cleaning_of(run, store).write_shard(Shard.parse(shard), store.cleaned(run).parent)


STEP = Step(
    run_step,
    place="cpu",
    outputs=["cleaned/{key}/shards/{shard}.json"],
    inputs=cleaning_inputs,
    resources=Resources(threads=4, minutes=as_long_as_allowed),
)
