"""pretrain: token files to checkpoints."""

import time

from snakelm.config import RunConfig, RunFolder
from snakelm.data.store import DataStore
from snakelm.launch.stop import EXIT_STOPPED_EARLY
from snakelm.steps.preprocess import prepare
from snakelm.train import train
from snakelm.train.job import check_resumable, flat_settings


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    started = time.time()
    check_resumable(folder, flat_settings(run))  # before a download that might take an hour
    prepare(run, folder, store)
    if not train(
        run, folder.root, store.token_prefix(run), store.tokenizer(run.tokenizer), started
    ):
        raise SystemExit(EXIT_STOPPED_EARLY)
