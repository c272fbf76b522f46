"""Tokenise one shard of a corpus. `preprocess` merges them."""

from snakelm.config import RunConfig, RunFolder
from snakelm.data.markers import part_files
from snakelm.data.store import DataStore
from snakelm.data.tokens.shards import Shard, shard_folder
from snakelm.steps.decompress import corpus_files
from snakelm.steps.preprocess import tokenising_inputs, tokenising_of
from snakelm.steps.registry import Step
from snakelm.steps.resources import Resources, as_long_as_allowed


def run_step(run: RunConfig, folder: RunFolder, store: DataStore, shard: str) -> None:
    training, _ = part_files(corpus_files(run, store))
    task = tokenising_of(run, store, training)
    task.write_shard(Shard.parse(shard), shard_folder(store.token_prefix(run)))


STEP = Step(
    run_step,
    place="cpu",
    outputs=["tokens/{key}/shards/{shard}.json"],
    inputs=tokenising_inputs,
    resources=Resources(threads=4, minutes=as_long_as_allowed),
)
