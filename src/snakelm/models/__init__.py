"""Model families. Their descriptions import no torch; only `Architecture.build` does."""

from snakelm.config import ModelConfig
from snakelm.models.architecture import Architecture, Box, Fused, Weight
from snakelm.models.gpt2 import GPT2Architecture

__all__ = ["Architecture", "Box", "Fused", "Weight", "architecture_of"]

_FAMILIES: dict[str, type[Architecture]] = {"gpt2": GPT2Architecture}


def architecture_of(config: ModelConfig) -> Architecture:
    return _FAMILIES[config.family](config)
