"""Typed, strict run configuration. Imports no torch."""

from snakelm.config.inference import InferenceConfig
from snakelm.config.load import dump_run, load_run, parse_run
from snakelm.config.model import ModelConfig
from snakelm.config.parallel import ParallelConfig
from snakelm.config.paths import RunFolder
from snakelm.config.run import DataConfig, RunConfig, TokenizerFiles
from snakelm.config.train import Precision, TrainConfig

__all__ = [
    "DataConfig",
    "InferenceConfig",
    "ModelConfig",
    "ParallelConfig",
    "Precision",
    "RunConfig",
    "RunFolder",
    "TokenizerFiles",
    "TrainConfig",
    "dump_run",
    "load_run",
    "parse_run",
]
