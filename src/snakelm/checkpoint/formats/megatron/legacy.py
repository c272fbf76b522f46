"""The legacy `torch` format of GPT-2: a file for each tensor-parallel rank of each stage."""

import itertools
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.archive import TorchArchive
from snakelm.checkpoint.containers.pickled import PickledFile
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.formats.megatron.flags import (
    GPT2_TOKENIZER,
    VERSION,
    common_flags,
    common_keys,
    saved_flags,
    unpadded_vocabulary,
)
from snakelm.checkpoint.formats.megatron.folders import (
    LATEST,
    RELEASE,
    describe_release,
    latest_iteration,
)
from snakelm.checkpoint.formats.megatron_style import (
    count_layers,
    noted_config,
    refuse_experts,
    shard_box,
    split_name,
)
from snakelm.checkpoint.parts import Array, Part, Place, claim, refuse_leftovers
from snakelm.config import ModelConfig
from snakelm.config.section import validate
from snakelm.core.errors import UserError
from snakelm.models import Architecture, architecture_of
from snakelm.models.sharding import share_of

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

_FILE, _FILE_WITHOUT_OPTIMIZER = "model_optim_rng.pt", "model_rng.pt"
_RANK_FOLDER = re.compile(r"mp_rank_(\d\d)(?:_(\d\d\d))?")
_ENCODER, _HEAD = "language_model.encoder.", "word_embeddings_for_head.weight"
_TOKENS = "language_model.embedding.word_embeddings.weight"
_OTHER_NAMES = {
    ".transformer.": ".encoder.",
    ".attention.": ".self_attention.",
    "_norm.": "_layernorm.",
}
# We implement these at one value alone, which is Megatron's default.
_FIXED = {
    "add_bias_linear": True,
    "add_position_embedding": True,
    "position_embedding_type": "learned_absolute",
    "normalization": "LayerNorm",
    "use_rotary_position_embeddings": False,
    "apply_layernorm_1p": False,
    "apply_residual_connection_post_layernorm": False,
    "untie_embeddings_and_output_weights": False,
    "group_query_attention": False,
    "squared_relu": False,
    "swiglu": False,
    "use_mcore_models": False,
}


class _Chunk(NamedTuple):
    """The layers in one `model` dictionary. An interleaved stage has several."""

    layers: range
    first: bool
    last: bool


def _places(
    architecture: Architecture, chunk: _Chunk, ranks: int, rank: int, rows: int
) -> dict[str, Place]:
    places = {}
    for name, weight in architecture.weights.items():
        place = Place(name, shard_box(name, weight, ranks, rank, rows))
        layer, rest = split_name(name)
        if layer is not None:
            if layer in chunk.layers:
                rest = re.sub(r"^attention\.", "self_attention.", rest)
                places[f"{_ENCODER}layers.{layer - chunk.layers.start}.{rest}"] = place
        elif "embeddings" not in rest:
            if chunk.last:
                places[_ENCODER + rest] = place
        elif chunk.first:
            places[f"language_model.embedding.{rest}"] = place
        elif chunk.last and weight.tied:
            places[_HEAD] = place
    return places


def _rank_folder(rank: int, stage: int, stages: int) -> str:
    return f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "")


class _Survey(NamedTuple):
    config: ModelConfig
    ranks: int
    stages: int
    vocabulary_rows: int


class LegacyModel(FoundModel):
    marker = LATEST
    nested = True

    @classmethod
    def locate(cls, folder: Path) -> list[Path]:
        if iteration := latest_iteration(folder):
            return [iteration]
        return [folder] if any(folder.glob("mp_rank_*/*.pt")) else []

    def read_config(self) -> ModelConfig:
        return noted_config(self.folder) or self._survey().config

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.reading import Checkpoint

        config, ranks, stages, rows = self._survey()
        architecture, parts = architecture_of(config), []
        for rank in range(ranks):
            files = [self._open(_rank_folder(rank, stage, stages)) for stage in range(stages)]
            # Interleaved stages take turns: each one's first chunk, then each one's second.
            turns = itertools.zip_longest(*map(_chunks_in, files), fillvalue={})
            held = [pair for turn in turns for pair in zip(files, turn, strict=True)]
            start = 0
            for number, (file, arrays) in enumerate(held):
                last = number == len(held) - 1
                stop = config.layers if last else start + count_layers(arrays)
                chunk, start = _Chunk(range(start, stop), number == 0, last), stop
                for key, place in _places(architecture, chunk, ranks, rank, rows).items():
                    parts.append(Part(place, claim(arrays, key, place.stored_shape, file.path)))
                refuse_leftovers(arrays, file.path)
        return Checkpoint(self.folder, architecture, parts)

    def _survey(self) -> _Survey:
        names = sorted(path.parent.name for path in self.folder.glob("mp_rank_*/model_*.pt"))
        present = [match for match in map(_RANK_FOLDER.fullmatch, names) if match]
        flags = _read_flags(self._open(present[0][0] if present else _rank_folder(0, 0, 1)))
        counted = [1 + max(int(match[axis] or 0) for match in present) for axis in (1, 2)]
        ranks = flags.get("tensor_model_parallel_size") or flags.get("model_parallel_size")
        ranks, stages = ranks or counted[0], flags.get("pipeline_model_parallel_size") or counted[1]
        first = self._open(_rank_folder(0, 0, stages))
        if not (tokens := _chunks_in(first)[0].get(_TOKENS)) or len(tokens.shape) != 2:
            raise UserError(f"{first.path} lacks {_TOKENS}. Of Megatron's models, give a GPT.")
        rows = tokens.shape[0] * ranks
        config = noted_config(self.folder) or _config_from(
            flags, self.assumed, unpadded_vocabulary(self, flags, ranks, rows), first.path
        )
        if problem := config.tensor_parallel_problem(ranks, "tensor_model_parallel_size"):
            raise UserError(f"{first.path}: {problem}")
        return _Survey(config, ranks, stages, rows)

    def _open(self, rank_folder: str) -> PickledFile:
        other = self.folder / rank_folder / _FILE_WITHOUT_OPTIMIZER
        return PickledFile(other if other.exists() else other.with_name(_FILE))


def _read_flags(file: PickledFile) -> dict[str, Any]:
    """Refuses a model that computes something else than our GPT-2."""
    arrays = _chunks_in(file)[0]
    refuse_experts(arrays, file.path)
    if any(key.startswith("decoder.") for key in arrays):
        raise UserError(
            f"{file.path} holds a Megatron Core model, which snakelm reads in the torch_dist "
            "format. Load it in Megatron with --ckpt-convert-format torch_dist and "
            "--ckpt-convert-save FOLDER."
        )
    version = file.content.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or version < 2:
        raise UserError(
            f"{file.path} has checkpoint_version {version}, which orders the attention weights "
            "otherwise. snakelm reads version 2 and later: load and save it with a newer Megatron."
        )
    if (saved := saved_flags(file.content)) is None:
        raise UserError(f"{file.path} lacks args, Megatron's flags. Save it again with Megatron.")
    flags = {k: v for k, v in saved.items() if isinstance(v, bool | int | float | str)}
    for flag, value in _FIXED.items():
        if flags.get(flag, value) != value:
            raise UserError(
                f"{file.path}: {flag} is {flags[flag]}, and snakelm implements only {value}. "
                "Use another model."
            )
    return flags


def _config_from(
    flags: Mapping[str, Any], assumed: Mapping[str, Any], vocab_size: int, origin: Path
) -> ModelConfig:
    # The fused kernel, which is the default, approximates.
    approximate = flags.get("bias_gelu_fusion", True) or flags.get("openai_gelu")
    values = common_keys(flags) | {"activation": "gelu_tanh" if approximate else "gelu"}
    values = {**assumed, **values, "family": "gpt2", "vocab_size": vocab_size}
    return validate(ModelConfig, values, origin)


def _chunks_in(file: PickledFile) -> list[dict[str, Array]]:
    numbered = itertools.takewhile(file.content.__contains__, map("model{}".format, range(1000)))
    return [
        {
            _usual_name(key): array
            for key, array in file.arrays(file.content.get(chunk)).items()
            if not key.endswith("_extra_state")
        }
        for chunk in list(numbered) or ["model"]
    ]


def _usual_name(key: str) -> str:
    for other, usual in _OTHER_NAMES.items():
        key = key.replace(other, usual)
    return key


class LegacyWriter(Writer):
    title = "Megatron's format"
    families = ("gpt2",)
    abilities = ("tensor_parallel", "pipeline_parallel")
    successor = "torch_dist"

    def files(self) -> Sequence[Container]:
        layers, stages = self.config.layers, self.layout.pipeline
        if layers % stages:
            fits = ", ".join(str(n) for n in range(1, layers + 1) if layers % n == 0)
            raise UserError(
                f"Megatron's stages are equal, and --pp {stages} does not divide {layers} layers. "
                f"Use one of {fits}."
            )
        ranks = range(self.layout.tensor)
        return [self._shard(rank, stage) for stage in range(stages) for rank in ranks]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        describe_release(folder, self.config, companions)

    def _shard(self, rank: int, stage: int) -> TorchArchive:
        ranks, stages = self.layout.tensor, self.layout.pipeline
        flags = {
            **_FIXED,
            **common_flags(self.config, self.layout, self.export.dtype_of("tokens.weight")),
            "bias_gelu_fusion": self.config.activation == "gelu_tanh",
            "openai_gelu": False,
            "tokenizer_type": GPT2_TOKENIZER,
        }
        layers = share_of(range(self.config.layers), stages, stage)
        chunk = _Chunk(layers, stage == 0, stage == stages - 1)
        places = _places(self.architecture, chunk, ranks, rank, flags["padded_vocab_size"])
        parts = [self.export.plain_part(place, key) for key, place in places.items()]
        model: dict[str, Any] = {}
        for part in parts:
            # The encoder is one flat dictionary. All else is nested.
            *path, leaf = part.values.key.split(".", 2 if _ENCODER in part.values.key else -1)
            branch = model
            for key in path:
                branch = branch.setdefault(key, {})
            branch[leaf] = part.values
        content = {"args": Namespace(**flags), "checkpoint_version": VERSION, "iteration": 0}
        file = Path(RELEASE, _rank_folder(rank, stage, stages), _FILE)
        return TorchArchive(file, parts, content | {"model": model})
