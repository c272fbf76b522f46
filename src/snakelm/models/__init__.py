"""Model families. Their specs import no torch; only `Architecture.build` does."""

from snakelm.config import ModelConfig, RunConfig
from snakelm.config.families import load_family
from snakelm.kernels import AttentionFeatures
from snakelm.models.architecture import Architecture
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.parts import AttentionSpec
from snakelm.models.sharding import Box, Weight
from snakelm.models.spec import ModelSpec

__all__ = ["Architecture", "Box", "Weight", "architecture_of", "attention_of", "family_of"]


def family_of(config: ModelConfig) -> type[Architecture]:
    return load_family(config.family)


def architecture_of(config: ModelConfig) -> Architecture:
    return family_of(config)(config)


def attention_of(config: ModelConfig) -> AttentionSpec:
    return _spec_for_layers(config).attention


def experts_of(config: ModelConfig) -> set[ExpertsSpec]:
    return set(_spec_for_layers(config).experts.values())


def training_attention(run: RunConfig) -> AttentionFeatures:
    model = run.model
    features = _spec_for_layers(model).attention_features(model.seq_length)
    documents = run.train.document_masks or bool(run.data and run.data.chat)
    return features._replace(dropout=model.dropout_at("attention"), documents=documents)


def _spec_for_layers(config: ModelConfig) -> ModelSpec:
    """They do not depend on the vocabulary, which may not be known yet."""
    sized = config.model_copy(update={"vocab_size": config.vocab_size or 1})
    return architecture_of(sized).spec


def may_overflow_fp16(run: RunConfig) -> bool:
    """In the forward pass, where loss scaling is no help."""
    return run.weights is not None and family_of(run.model).trained_weights_overflow_fp16
