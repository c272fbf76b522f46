"""A run file: its sections, and the checks that span them."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from snakelm.config.data import DataConfig as DataConfig
from snakelm.config.data import TokenizerConfig as TokenizerConfig
from snakelm.config.data import TokenizerFiles as TokenizerFiles
from snakelm.config.evaluate import EvaluateConfig
from snakelm.config.inference import InferenceConfig
from snakelm.config.limits import MOST_RANKS, MOST_SAMPLES
from snakelm.config.measure import MeasureConfig
from snakelm.config.mistakes import Conflicts
from snakelm.config.model import AnyModelConfig, ModelConfig, Role, advise_divisor
from snakelm.config.parallel import ParallelConfig
from snakelm.config.section import Section
from snakelm.config.sweep import SweepConfig
from snakelm.config.tokenizer import TrainedVocabulary
from snakelm.config.train import TrainConfig
from snakelm.core.errors import UserError

LARGEST_DERIVED_MICRO_BATCH = 8


class RunConfig(Section):
    model: AnyModelConfig
    """The architecture. With `weights`, leave out `layers`, `hidden_size` and `heads`, or the whole
    section: every key that you do not give then follows from them, and so does `tokenizer`."""
    weights: Annotated[str, Field(min_length=1)] | None = None
    """A model to start from: `hf://OWNER/REPO`, which `@REVISION` pins, a folder in any format that
    snakelm reads, or a tar or zip archive of one, whole or as a glob over its parts."""
    data: DataConfig | None = None
    """The corpus. Without it, the run only generates, from `weights`."""
    tokenizer: TokenizerConfig = "gpt2"
    """`gpt2`, a hub model's as `hf://OWNER/REPO`, or the keys of this section."""
    train: TrainConfig = Field(TrainConfig(), validate_default=True)
    """The optimiser, precision, validation and checkpoints."""
    parallel: ParallelConfig = ParallelConfig()
    """The layout of training, which takes `data` x `context` x `tensor` x `pipeline` ranks."""
    export_dtype: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the workflow's `model/`. Unset: that of `weights`, or else fp32."""
    inference: InferenceConfig = Field(InferenceConfig(), validate_default=True)
    """What the workflow generates after training, and on which layout."""
    evaluate: EvaluateConfig = EvaluateConfig()
    """What the workflow scores the model on, besides the test share of `data.split`."""
    measure: MeasureConfig = MeasureConfig()
    """What training measures about itself."""
    sweep: SweepConfig | None = None
    """Short jobs that show how the run scales. Each layout is tried with each batch size."""
    needs_accelerators: bool = False
    """On a machine with too few, the workflow rehearses the run instead of training it on CPUs."""

    _whole: "RunConfig | None" = PrivateAttr(None)

    @property
    def trains(self) -> bool:
        return self.data is not None

    @property
    def corpus(self) -> DataConfig:
        if self.data is None:
            raise UserError("this run has no `data` section, so there is nothing to train on")
        return self.data

    @property
    def scores_test_share(self) -> bool:
        return bool(self.data and self.data.split_shares[2] and self.evaluate.test_tokens)

    @property
    def evaluates(self) -> bool:
        return self.scores_test_share or self.evaluate.lists_anything

    @property
    def decontaminates(self) -> bool:
        """Whether its token files depend on the texts and tasks of `evaluate`."""
        return any(
            p.clean and p.clean.decontaminate for p in (self.data.parts if self.data else ())
        )

    @property
    def scoring(self) -> InferenceConfig:
        """How one replica holds the model in evaluation."""
        keys = {"tensor", "pipeline", "dtype", "quantize"}
        own = self.evaluate.model_dump(include=keys, exclude_none=True)
        values = self.inference.model_dump(include=keys) | own
        return InferenceConfig(**{k: v for k, v in values.items() if v != "none"})

    def layout_of(self, section: Literal["parallel", "inference", "evaluate"]) -> ParallelConfig:
        if section == "parallel":
            return self.parallel
        each = self.inference if section == "inference" else self.scoring
        replicas = 1 if section == "inference" else self.evaluate.data
        return ParallelConfig(data=replicas, tensor=each.tensor, pipeline=each.pipeline)

    @property
    def prepends_start_token(self) -> bool:
        """Whether documents begin as the tokenizer's template has prompts begin."""
        return bool(self.weights and self.model.has_start_token and not self.corpus.chat)

    @property
    def parts(self) -> list["RunConfig"]:
        """This run once for each data set of its blend, with only that as its `data`."""
        if not (self.data and self.data.blend):
            return [self] * self.trains
        parts = [self.model_copy(update={"data": data}) for data in self.data.parts]
        for part in parts:
            part._whole = self
        return parts

    @property
    def whole(self) -> "RunConfig":
        """The run that this is one of the `parts` of, or else itself."""
        return self._whole or self

    @property
    def micro_batch_size(self) -> int:
        """As given, or else the largest, up to 8, that gives every pipeline stage work."""
        if self.train.micro_batch_size:
            return self.train.micro_batch_size
        samples = self.train.global_batch_size // self.parallel.shards("samples")
        largest = min(LARGEST_DERIVED_MICRO_BATCH, max(1, samples // self.parallel.pipeline))
        return max(size for size in range(1, largest + 1) if samples % size == 0)

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each rank accumulates in a step."""
        replicas = self.parallel.shards("samples")
        return self.train.global_batch_size // (replicas * self.micro_batch_size)

    def values(self) -> dict[str, Any]:
        """With every default, but for those that, once stated, may change the weights' context."""
        keys = {"seq_length", *self.model.keys_of(Role.POSITIONS)} if self.weights else set()
        return self.model_dump(exclude={"model": keys - self.model.model_fields_set})

    def replace(self, **sections: dict[str, Any]) -> "RunConfig":
        """A checked copy with some keys changed: `run.replace(train={"steps": 20})`."""
        values = self.values()
        if "steps" in sections.get("train", ()):
            values["train"]["epochs"] = None
        return RunConfig.model_validate(values | {k: values[k] | v for k, v in sections.items()})

    @field_validator("train")
    @classmethod
    def _with_familys_defaults(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        defaults = info.data["model"].train_defaults if info.data.get("model") else {}
        return train.model_copy(
            update={k: v for k, v in defaults.items() if k not in train.model_fields_set}
        )

    @field_validator("inference", mode="before")
    @classmethod
    def _prompt_as_trained(cls, inference: Any, info: ValidationInfo) -> Any:
        if not (info.data.get("data") and info.data["data"].chat):
            return inference
        if isinstance(inference, InferenceConfig):
            inference = inference.model_dump(exclude_unset=True)
        return {"chat": True} | inference if isinstance(inference, dict) else inference

    @model_validator(mode="after")
    def _check_across_sections(self) -> "RunConfig":
        if conflicts := [
            *self._layout_conflicts(),
            *self._expert_conflicts(),
            *self._context_conflicts(),
            *self._purpose_conflicts(),
            *self._vocabulary_conflicts(),
            *self._pairs_conflicts(),
            *self._chat_conflicts(),
            *self._mask_conflicts(),
            *self._batch_conflicts(),
        ]:
            raise Conflicts(conflicts)
        return self

    def _layout_conflicts(self) -> Iterator[str]:
        model, parallel = self.model, self.parallel
        if parallel.ranks > MOST_RANKS:
            yield f"parallel has {parallel.ranks:,} ranks, above the limit of {MOST_RANKS:,}"
        for key in ("parallel", "inference", "evaluate"):
            ranks = getattr(self, key).tensor
            if ranks and (problem := model.tensor_parallel_problem(ranks, f"{key}.tensor")):
                yield problem
        for key in ("inference", "evaluate"):
            if (stages := getattr(self, key).pipeline or 1) > model.depth:
                yield (
                    f"model.layers ({model.depth}) cannot fill {stages} pipeline stages. "
                    f"Lower {key}.pipeline."
                )
        for key, length in model.lengths.items():
            if parallel.sequence and length % parallel.tensor:
                yield (
                    f"parallel.sequence needs model.{key} ({length}) to be divisible "
                    f"by parallel.tensor ({parallel.tensor})"
                )
        if parallel.stages > model.depth:
            yield (
                f"model.layers ({model.depth}) cannot fill {parallel.stages} pipeline stages. "
                f"Lower parallel.pipeline ({parallel.pipeline}), or interleave less."
            )

    def _expert_conflicts(self) -> Iterator[str]:
        experts, ranks = self.model.routed_experts, self.parallel.expert
        if not experts and ranks > 1:
            yield "parallel.expert is for a model with experts, and this has none"
        if not experts and self.train.balance_loss not in (0, TrainConfig().balance_loss):
            yield "train.balance_loss is for a model with experts, and this has none"
        if experts % ranks:
            yield (
                f"model.experts ({experts}) is not divisible by parallel.expert ({ranks}). "
                f"{advise_divisor('parallel.expert', math.gcd(experts, self.parallel.data))}"
            )
        if self.data and not self.weights:
            yield from self.model.problems_from_scratch()

    def _context_conflicts(self) -> Iterator[str]:
        model, parallel = self.model, self.parallel
        if parallel.context == 1:
            return
        if model.has_encoder:
            yield f"parallel.context is for decoders, and {model.family} has an encoder"
            return
        context = f"parallel.context ({parallel.context})"
        both = (
            f"{context} x parallel.tensor ({parallel.tensor})" if parallel.tensor > 1 else context
        )
        tokens = model.seq_length // (parallel.tensor if parallel.sequence else 1)
        remedy = advise_divisor(
            "parallel.context", math.gcd(model.heads // parallel.tensor, tokens)
        )
        if model.heads % (parallel.context * parallel.tensor):
            yield f"model.heads ({model.heads}) is not divisible by {both}. {remedy}"
        if model.seq_length % parallel.shards("sequence"):
            divisor = both if parallel.sequence else context
            yield f"model.seq_length ({model.seq_length}) is not divisible by {divisor}. {remedy}"

    def _purpose_conflicts(self) -> Iterator[str]:
        if self.data is None and self.weights is None:
            yield "data: this key is required, unless `weights` names a model to run"
        has_length = self.train.epochs or self.train.steps != TrainConfig().steps
        if self.data is None and (has_length or self.parallel.ranks > 1):
            yield "train and parallel are for training, which needs a `data` section"
        for key in ("starting_weights", "checkpoints") if self.data is None else ():
            if getattr(self.evaluate, key):
                yield f"evaluate.{key} is for a curve over training, which needs a `data` section"
        if self.decontaminates and not self.evaluate.lists_anything:
            yield "data.clean.decontaminate needs something in evaluate.texts or evaluate.tasks"

    def _vocabulary_conflicts(self) -> Iterator[str]:
        has_text = self.trains and all(part.corpus.source for part in self.parts)
        if isinstance(self.tokenizer, TrainedVocabulary) and not has_text:
            yield (
                "tokenizer.train_bpe learns from the text of a dataset or source. For token files "
                "or weights, name the tokenizer that they were made with."
            )

    def _pairs_conflicts(self) -> Iterator[str]:
        has_pairs = self.data is not None and self.data.pairs is not None
        if has_pairs and not self.model.has_encoder:
            able = [name for name, kind in ModelConfig.variants().items() if kind.has_encoder]
            yield f"data.pairs is for family {' or '.join(able)}, and this is {self.model.family}"
        if self.train.target_rouge1 and not has_pairs:
            yield "train.target_rouge1 needs data.pairs, whose targets ROUGE scores"

    def _chat_conflicts(self) -> Iterator[str]:
        key = (
            "data.chat"
            if self.data and self.data.chat
            else self.inference.chat and "inference.chat"
        )
        if key and self.model.has_encoder:
            yield f"{key} is for decoders, and {self.model.family} has an encoder. Use data.pairs."

    def _mask_conflicts(self) -> Iterator[str]:
        if self.train.document_masks and not self.model.is_causal:
            able = [name for name, kind in ModelConfig.variants().items() if kind.is_causal]
            yield (
                f"train.document_masks is for family {' or '.join(able)}, and this is "
                f"{self.model.family}"
            )

    def _batch_conflicts(self) -> Iterator[str]:
        train, parallel = self.train, self.parallel
        if train.steps * train.global_batch_size > MOST_SAMPLES:
            yield f"train.steps x train.global_batch_size is above the limit of {MOST_SAMPLES:,}"
        micro = train.micro_batch_size
        if train.global_batch_size % (parallel.data * (micro or 1)):
            yield (
                f"train.global_batch_size ({train.global_batch_size}) must be a multiple of "
                f"parallel.data ({parallel.data})"
                + (f" x train.micro_batch_size ({micro})" if micro else "")
            )
            return
        rounds = max(1, self.micro_batches // parallel.pipeline)
        if parallel.stages > parallel.pipeline and self.micro_batches % rounds:
            yield (
                f"parallel.schedule interleaved cannot divide {self.micro_batches} micro-batches "
                f"into equal rounds. Make them a multiple of parallel.pipeline "
                f"({parallel.pipeline}), through train.micro_batch_size."
            )
