"""The `model` section: the keys that every family has. A family's config class adds its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    Field,
    PositiveFloat,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from snakelm.config.families import family_names, is_family, load_family
from snakelm.config.limits import MOST_HIDDEN, Heads, Hidden, Layers, Tokens, Width
from snakelm.config.section import Section
from snakelm.core.errors import UserError

Probability = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]


class Role(Enum):
    """What a key means for stored weights. A field is annotated with one, or else is a SHAPE."""

    SHAPE = auto()  # decides what the weights compute, so a run that loads them must agree
    POSITIONS = auto()  # as SHAPE, but a run that trains may state another, for a longer context
    CAPACITY = auto()  # the rows of a table, which some formats pad
    LENGTH = auto()  # of a sample, or of one side of it. Tuning may choose another
    TOKEN_ID = auto()  # follows from the tokenizer unless given, and some formats lack it
    TRAINING = auto()  # the only kind that may change when a run resumes


class ModelConfig(Section):
    """Calling or validating this class gives an instance of the named family's own."""

    has_encoder: ClassVar[bool] = False  # then a sample, like a prompt, has a source and a target
    is_causal: ClassVar[bool] = True  # it learns each next token of a text from those before
    train_defaults: ClassVar[dict[str, Any]] = {}  # for keys of `train`, in place of their own
    has_start_token: ClassVar[bool] = False  # its released models see one before each document
    example_prompt: ClassVar[str] = "The Congress"  # for a rehearsal

    family: str = "gpt2"
    """`gpt2`, `llama`, `glm` or `t5`. An installed package can add others."""
    layers: Layers
    """Transformer layers. Of T5, the encoder's."""
    hidden_size: Hidden
    """The width of the residual stream."""
    heads: Heads
    """Attention heads."""
    ffn_size: Width
    """The MLP's width. Unset: 4 x `hidden_size`, or for Llama and GLM 8/3 x, rounded up to a
    multiple of 16."""
    seq_length: Annotated[Tokens, Role.LENGTH] = 1024
    """Tokens in a training sample. Of T5, in its source. Where `model` follows from `weights`, the
    default is at most their context."""
    max_positions: Annotated[Tokens | None, Role.CAPACITY] = None
    """The context: the longest sequence in generation, and the rows of GPT-2's position table.
    Unset: `seq_length`, or the context of `weights` if that is longer."""
    vocab_size: Annotated[Tokens | None, Role.CAPACITY] = None
    """Before padding to a multiple of 128. Unset: the tokenizer's, with the family's markers."""
    dropout: Annotated[Probability, Role.TRAINING] = 0.0
    """The rate wherever the next three keys are left out."""
    embedding_dropout: Annotated[Probability | None, Role.TRAINING] = None
    """On the embeddings."""
    attention_dropout: Annotated[Probability | None, Role.TRAINING] = None
    """On the attention probabilities."""
    residual_dropout: Annotated[Probability | None, Role.TRAINING] = None
    """On what attention and the MLP add to the residual stream."""
    activation: Activation = "gelu_tanh"
    """The MLP's. `gelu_tanh` is the approximate GELU."""
    norm_epsilon: PositiveFloat = 1e-5
    """Added to the variance in each norm."""
    init_std: Annotated[PositiveFloat, Role.TRAINING] = 0.02
    """The standard deviation of the initial weights. T5 has its own rule."""

    def __new__(cls, /, **values: Any) -> Any:
        return super().__new__(_class_for(values) if cls is ModelConfig else cls)

    @classmethod
    def variants(cls) -> dict[str, type["ModelConfig"]]:
        """The config class of each family. One that cannot load troubles only those who use it."""
        found = {}
        for name in family_names():
            with suppress(UserError):
                found[name] = load_family(name).config_class
        return found

    @classmethod
    def keys_of(cls, *roles: Role) -> list[str]:
        return [
            key
            for key, field in cls.model_fields.items()
            if next((m for m in field.metadata if isinstance(m, Role)), Role.SHAPE) in roles
        ]

    @classmethod
    def fixed_keys(cls) -> list[str]:
        """Those that must stay as they were when a run resumes."""
        return cls.keys_of(*set(Role) - {Role.TRAINING})

    @classmethod
    def with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fills in the keys whose defaults follow from others. `given` has not been checked yet."""
        return {"ffn_size": 4 * min(size_in(given, "hidden_size"), MOST_HIDDEN)} | given

    def problems(self) -> Iterator[str]:
        """Between keys that are each valid."""
        if self.own_head_size is None and self.hidden_size % self.heads:
            yield f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads})"
        if self.context_length < self.seq_length:
            yield (
                f"max_positions ({self.max_positions}) must be at least seq_length "
                f"({self.seq_length})"
            )

    @property
    def context_length(self) -> int:
        """The longest sequence that the model takes. Training sees `seq_length` of it."""
        return self.max_positions or self.seq_length

    @property
    def lengths(self) -> dict[str, int]:
        """The tokens of a sample, by the key that sets each side of it."""
        return {key: getattr(self, key) for key in self.keys_of(Role.LENGTH)}

    @property
    def shape(self) -> dict[str, Any]:
        """The keys that decide what its weights compute. Models that compute the same agree."""
        return {key: getattr(self, key) for key in self.keys_of(Role.SHAPE, Role.POSITIONS)}

    @property
    def own_head_size(self) -> int | None:
        """For a family that has a key for it."""
        return None

    @property
    def head_size(self) -> int:
        return self.own_head_size or self.hidden_size // self.heads

    @property
    def depth(self) -> int:
        """All layers, which a pipeline shares out."""
        return self.layers

    @property
    def routed_experts(self) -> int:
        """In each layer that has a router."""
        return 0

    def problems_from_scratch(self) -> Iterator[str]:
        """What a trained model may have, but one from random weights should not."""
        return iter(())

    def dropout_at(self, site: Literal["embedding", "attention", "residual"]) -> float:
        own: float | None = getattr(self, f"{site}_dropout")
        return self.dropout if own is None else own

    @property
    def tensor_parallel_sizes(self) -> dict[str, int]:
        """What tensor-parallel ranks must divide evenly, by its keys."""
        return {"heads": self.heads, "ffn_size": self.ffn_size}

    def tensor_parallel_problem(self, ranks: int, key: str) -> str | None:
        """Why `ranks` tensor-parallel ranks, set by `key`, cannot share this model, if so."""
        most = math.gcd(*self.tensor_parallel_sizes.values())
        for name, size in self.tensor_parallel_sizes.items():
            if size % ranks:
                problem = f"model.{name} ({size}) is not divisible by {key} ({ranks})."
                return f"{problem} {advise_divisor(key, most)}"
        return None

    def without_sizes(self) -> dict[str, Any]:
        """The keys that a rehearsal's tiny model of 4 heads needs, to run the same operations."""
        values = self.model_dump().items()
        return {k: v for k, v in values if isinstance(v, bool | str) or k.endswith("dropout")}

    def smallest_sizes(self, stages: int, tensor: int) -> dict[str, Any]:
        """Of a tiny model that verifies a layout. They are chosen to divide badly.

        `tensor` counts the context-parallel ranks too, which also divide heads and tokens.
        """
        return {
            "layers": stages + 1,
            "heads": 2 * tensor,
            "hidden_size": 16 * tensor,
            "ffn_size": 40 * tensor,
            "seq_length": 8 * tensor,
            "max_positions": None,
            "vocab_size": 257,
            **dict.fromkeys(self.keys_of(Role.TOKEN_ID)),
        }

    def fewest_experts(self, ranks: int) -> dict[str, Any]:
        """The keys that leave a tiny model a few experts for each expert-parallel rank."""
        return {}

    @classmethod
    def _takes(cls, key: str, value: Any) -> bool:
        if key not in cls.model_fields:
            return False
        kind = cls.model_fields[key].annotation
        return get_origin(kind) is not Literal or value in get_args(kind)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        """Another family's key or value is refused as such, unless it is null."""
        if not isinstance(values, dict):
            return values
        given = dict(values)
        for key, value in values.items():
            if cls._takes(key, value):
                continue
            owners = [name for name, other in cls.variants().items() if other._takes(key, value)]
            if owners and value is None:
                del given[key]
            elif owners:
                setting = f"{key} {value}" if key in cls.model_fields else key
                family = values.get("family", cls.model_fields["family"].default)
                raise ValueError(
                    f"{setting} is for family {' or '.join(owners)}, and this is {family}"
                )
        return cls.with_defaults(given)

    @model_validator(mode="after")
    def _check(self) -> "ModelConfig":
        if problem := next(self.problems(), None):
            raise ValueError(problem)
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _choose_class(cls, values: Any, validate: Callable[[Any], Any]) -> Any:
        if cls is ModelConfig and isinstance(values, dict):
            return _class_for(values).model_validate(values)
        return validate(values)

    @model_serializer(mode="wrap")
    def _leave_out_unset_context(self, dump: SerializerFunctionWrapHandler) -> Any:
        return {k: v for k, v in dump(self).items() if k != "max_positions" or v is not None}


# The type of a field. With plain `ModelConfig`, pydantic would not write a family's own keys.
AnyModelConfig = SerializeAsAny[ModelConfig]


def size_in(given: dict[str, Any], key: str, default: int = 1) -> int:
    """A wrong value gives `default`, so that it is one mistake, and not one in each derived key."""
    value = given.get(key)
    return value if type(value) is int and value > 0 else default


def gated_ffn_size(given: dict[str, Any]) -> int:
    """Three matrices of 8/3 weigh as much as two of 4."""
    return 16 * math.ceil(min(size_in(given, "hidden_size"), MOST_HIDDEN) / 6)


def _class_for(values: dict[str, Any]) -> type[ModelConfig]:
    name = values.get("family", ModelConfig.model_fields["family"].default)
    if is_family(name):
        return load_family(name).config_class
    *others, last = map(repr, family_names())
    expected = {"expected": f"{', '.join(others)} or {last}"}
    raise ValidationError.from_exception_data(
        "ModelConfig",
        [{"type": "literal_error", "loc": ("family",), "input": name, "ctx": expected}],
    )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def advise_divisor(key: str, number: int) -> str:
    fits = ", ".join(map(str, divisors(number)))
    return f"Set {key} to one of {fits}." if number > 1 else f"Set {key} to 1."
