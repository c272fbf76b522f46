"""SwissArmyTransformer's checkpoints of GLM, INT8 and INT4 included: a file for each rank."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.archive import TorchArchive
from snakelm.checkpoint.containers.pickled import PickledFile
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.formats.megatron_style import (
    NOTES,
    Notes,
    count_layers,
    glm_config,
    noted_config,
    pointed_folder,
    read_pointer,
    refuse_experts,
    shard_box,
    their_name,
)
from snakelm.checkpoint.parts import (
    Array,
    Part,
    Place,
    Quantization,
    Segments,
    claim,
    quantized_shape,
    refuse_leftovers,
)
from snakelm.config import ModelConfig
from snakelm.core.errors import UserError
from snakelm.models import Architecture, architecture_of

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

_LATEST = "latest"
_SHARD = "mp_rank_{:02d}_model_states.pt"
_SHARDS = "mp_rank_*_model_states.pt"
_SCALE = "_scale"
_ITERATION = 1  # of what we write. SAT refuses 0


def _places(architecture: Architecture, ranks: int, rank: int, rows: int) -> dict[str, Place]:
    """QKV is ordered by head, as ours is. A GeGLU shard holds its values, then its gates."""
    return {
        f"transformer.{their_name(name)}": Place(
            name,
            shard_box(name, weight, ranks, rank, rows),
            Segments.apart(weight) if ".mlp." in name else None,
        )
        for name, weight in architecture.weights.items()
    }


class _Survey(NamedTuple):
    config: ModelConfig
    ranks: int
    vocabulary_rows: int
    quantization: Quantization | None


class SatModel(FoundModel):
    marker = _LATEST
    nested = True

    @classmethod
    def locate(cls, folder: Path) -> list[Path]:
        latest = folder / _LATEST
        # Under DeepSpeed, transformers' Trainer leaves a file of that name too.
        if latest.is_file() and not latest.read_bytes().startswith(b"global_step"):
            return [pointed_folder(latest, read_pointer(latest))]
        return [folder] if any(folder.glob(_SHARDS)) else []

    def read_config(self) -> ModelConfig:
        return noted_config(self.folder) or self._survey().config

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.reading import Checkpoint

        config, ranks, rows, quantization = self._survey()
        architecture, parts = architecture_of(config), []
        paths = [self.folder / _SHARD.format(rank) for rank in range(ranks)]
        if others := set(self.folder.glob(_SHARDS)) - set(paths):
            raise UserError(
                f"{paths[0]} is one of {ranks} shards, so {min(others)} belongs to another "
                "checkpoint. Move it away."
            )
        for rank, path in enumerate(paths):
            arrays = _arrays_in(path)
            for key, place in _places(architecture, ranks, rank, rows).items():
                if quantization and architecture.weights[place.name].quantizable:
                    shape = quantized_shape(place, quantization)
                    values = claim(arrays, key, shape, path, integers=True)
                    parts.append(Part(place, values, claim(arrays, key + _SCALE, shape[:1], path)))
                else:
                    parts.append(Part(place, claim(arrays, key, place.stored_shape, path)))
            refuse_leftovers(arrays, path)
        return Checkpoint(self.folder, architecture, parts, quantization)

    def _survey(self) -> _Survey:
        """From the first shard's shapes. Counting files would not notice the last one missing."""
        path = self.folder / _SHARD.format(0)
        arrays = _arrays_in(path)

        def matrix(name: str) -> tuple[int, ...]:
            array = arrays.get(key := f"transformer.{their_name(name)}")
            if not (array and len(array.shape) == 2 and all(array.shape)):
                raise UserError(f"{path} lacks {key}. Of SAT's models, snakelm reads only GLM's.")
            return array.shape

        tokens, hidden = matrix("tokens.weight")
        qkv_rows, qkv_columns = matrix("blocks.0.attention.qkv.weight")
        ranks = max(1, 3 * hidden // qkv_rows)
        quantization: Quantization | None = None
        if any(key.endswith(_SCALE) for key in arrays):
            quantization = "int8" if qkv_columns == hidden else "int4"
        recorded = {
            "layers": count_layers(arrays),
            "hidden_size": hidden,
            "ffn_size": matrix("blocks.0.mlp.up.weight")[0] * ranks // 2,
            "vocab_size": tokens * ranks,
        }
        config = noted_config(self.folder) or glm_config(recorded, self.assumed, ranks, self.folder)
        return _Survey(config, ranks, tokens * ranks, quantization)


def _arrays_in(path: Path) -> dict[str, Array]:
    file = PickledFile(path)
    arrays = file.arrays(file.content.get("module"))
    refuse_experts(arrays, path)
    return {key: array for key, array in arrays.items() if not key.endswith("rotary_emb.inv_freq")}


class SatWriter(Writer):
    title = "SAT's format"
    families = ("glm",)
    abilities = ("tensor_parallel", "quantized")

    def files(self) -> Sequence[Container]:
        return [self._shard(rank) for rank in range(self.layout.tensor)]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        Notes(model=self.config).write(folder / str(_ITERATION) / NOTES)
        (folder / _LATEST).write_text(str(_ITERATION))
        companions.save(folder)

    def _shard(self, rank: int) -> TorchArchive:
        assert self.config.vocab_size
        export, ranks = self.export, self.layout.tensor
        rows = math.ceil(self.config.vocab_size / ranks) * ranks
        parts = [
            export.quantized_part(place, key, key + _SCALE, grouped=False)
            if export.quantizes(place.name)
            else export.plain_part(place, key)
            for key, place in _places(self.architecture, ranks, rank, rows).items()
        ]
        module = {array.key: array for part in parts for array in part.arrays}
        path = Path(str(_ITERATION), _SHARD.format(rank))
        return TorchArchive(path, parts, {"module": module, "iteration": _ITERATION})
