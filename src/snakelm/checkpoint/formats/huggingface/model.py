"""Reading and writing the folders of transformers' `from_pretrained`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.pickled import PickledFile
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.containers.safetensors import SafetensorsFile, in_shards, read_safetensors
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.formats.huggingface.config import (
    CONFIG,
    FAMILIES,
    SAFETENSORS,
    read_config,
    read_generation,
    read_json,
    type_for,
    write_config,
    write_json,
)
from snakelm.checkpoint.formats.huggingface.family import HEAD, Family
from snakelm.checkpoint.formats.huggingface.files import INDEX_SUFFIX, weight_files
from snakelm.checkpoint.parts import Array, Part, Place, Segments, claim, refuse_leftovers
from snakelm.config import ModelConfig
from snakelm.config.generation import Generation
from snakelm.core.errors import UserError
from snakelm.models import Architecture, architecture_of

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

# What torch.compile, DDP, FSDP and activation checkpointing call the module that they wrap.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def _places(architecture: Architecture, family: Family[Any]) -> dict[str, Place]:
    """By their name, less the prefix. They keep no padding, and store all queries first."""
    places = {}
    for name, weight in architecture.weights.items():
        box = (weight.whole[0][: weight.real_rows], *weight.whole[1:])
        for tensor in family.tensors_of(name, architecture.config):
            segments = Segments.apart(weight, *tensor.segments)
            places[tensor.name] = Place(name, box, segments, tensor.transposed)
    return places


class HuggingFaceModel(FoundModel):
    marker = CONFIG

    def read_config(self) -> ModelConfig:
        return read_config(self.folder)

    def load_generation(self) -> Generation:
        return read_generation(self.folder)

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.reading import Checkpoint, mapped

        architecture = architecture_of(self.read_config())
        family = FAMILIES[read_json(self.folder / CONFIG)["model_type"]]
        arrays = _named_arrays(self.folder, family)
        places = _places(architecture, family)
        for copy, original in family.copies_in(architecture.config).items():
            if copy in places:  # a weight of its own here, which is saved once if it was tied there
                if original in arrays:
                    arrays.setdefault(copy, arrays[original])
            elif second := arrays.pop(copy, None):
                first = arrays.setdefault(original, second)
                if not mapped(first).equal(mapped(second)):
                    raise UserError(
                        f"{self.folder}: {copy} differs from {original}, to which {CONFIG} "
                        "ties it. Correct tie_word_embeddings, or use another model."
                    )
        parts = [
            Part(place, claim(arrays, key, place.stored_shape, self.folder))
            for key, place in places.items()
        ]
        refuse_leftovers(arrays, self.folder)
        return Checkpoint(self.folder, architecture, parts)


def _named_arrays(folder: Path, family: Family) -> dict[str, Array]:
    """By their names in the plain model, less the family's prefix."""
    arrays: dict[str, Array] = {}
    keys: dict[str, str] = {}
    for path in weight_files(folder):
        for key, array in _arrays_in(path).items():
            name = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
            if name.endswith(family.buffers):
                continue
            for own, view in family.as_released(name.removeprefix(family.prefix), array).items():
                if own in keys:
                    raise UserError(
                        f"{folder}: {keys[own]} and {key} name the same weight. Save one model "
                        "alone."
                    )
                arrays[own], keys[own] = view, key
    return arrays


def _arrays_in(path: Path) -> dict[str, Array]:
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    file = PickledFile(path)
    return file.arrays(file.content)


class HuggingFaceWriter(Writer):
    title = "Hugging Face's format"
    families = frozenset(each.family for each in FAMILIES.values())

    @classmethod
    def why_not(cls, config: ModelConfig) -> str | None:
        types = [name for name, each in FAMILIES.items() if each.is_for(config)]
        if not types or type_for(config):
            return super().why_not(config)
        options = FAMILIES[types[0]].options_of(config)
        return f"none of Hugging Face's types {', '.join(types)} has {options}"

    def _type(self, companions: Companions) -> Family[Any]:
        family = type_for(self.config, companions.generation)
        assert family
        return family

    def files(self) -> Sequence[Container]:
        family = self._type(Companions())  # all that can hold it name its weights alike
        parts = [
            self.export.plain_part(place, key if key == HEAD else family.prefix + key)
            for key, place in _places(self.architecture, family).items()
        ]
        shards = in_shards(parts, self.layout.shard_bytes)
        count = len(shards)
        names = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
        return [
            SafetensorsFile(Path(name if count > 1 else SAFETENSORS), shard)
            for name, shard in zip(names, shards, strict=True)
        ]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        arrays = [part.values for file in files for part in file.parts]
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(array.bytes for array in arrays)},
                "weight_map": {array.key: array.file.name for array in arrays},
            }
            write_json(folder / (SAFETENSORS + INDEX_SUFFIX), index)
        family = self._type(companions)
        write_config(folder, family, self.config, arrays[0].dtype, companions)
        if tokenizer := companions.tokenizer:
            if companions.generation and companions.generation.own_tokenizer:
                tokenizer.save(folder)
            else:
                family.save_tokenizer(tokenizer, self.config, folder)
