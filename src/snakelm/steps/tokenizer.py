"""Put the run's tokenizer in the store."""

from snakelm.config import RunConfig, RunFolder
from snakelm.data.store import DataStore
from snakelm.data.vocabulary import stored_tokenizer


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    stored_tokenizer(run.tokenizer, store)
