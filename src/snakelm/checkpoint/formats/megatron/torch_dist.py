"""Megatron Core's `torch_dist`: a distributed checkpoint of whole tensors, for any layout."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.distributed import (
    INDEX,
    Chunk,
    ChunkFile,
    DistributedCheckpoint,
    write_index,
)
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.containers.safetensors import in_shards
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.formats.megatron.core_families import FAMILIES, Family, family_with
from snakelm.checkpoint.formats.megatron.core_names import (
    TOKENS,
    SavedWeights,
    Slot,
    extra_state_keys,
    slots_of,
)
from snakelm.checkpoint.formats.megatron.core_settings import (
    COMMON,
    COMMON_OBJECT,
    Settings,
    read_settings,
)
from snakelm.checkpoint.formats.megatron.flags import (
    VERSION,
    common_flags,
    common_keys,
    unpadded_vocabulary,
)
from snakelm.checkpoint.formats.megatron.folders import RELEASE, describe_release, latest_iteration
from snakelm.checkpoint.formats.megatron_style import noted_config
from snakelm.checkpoint.parts import ITEM_BYTES, Array, Part, claim, refuse_leftovers
from snakelm.config import ModelConfig
from snakelm.config.section import read_yaml, validate
from snakelm.core.errors import UserError
from snakelm.models import Box, architecture_of
from snakelm.models.sharding import overlap, share_of, slices_within
from snakelm.tokenizers.files import json_bytes, read_object

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

_STATED = "model.yaml"  # the user's, with keys of a run file's `model`
_BACKENDS_FILE = "metadata.json"  # Megatron writes it last
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class TorchDistModel(FoundModel):
    marker = INDEX
    nested = True

    @classmethod
    def locate(cls, folder: Path) -> list[Path]:
        folder = latest_iteration(folder) or folder
        is_listed = any((folder / name).is_file() for name in (INDEX, COMMON))
        is_megatrons = is_listed and (folder / _BACKENDS_FILE).is_file()
        return [folder] if is_megatrons or any(folder.glob("*.distcp")) else []

    def read_config(self) -> ModelConfig:
        return noted_config(self.folder) or self._config_of(self._open_index())

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.reading import Checkpoint

        checkpoint = self._open_index()
        architecture = architecture_of(noted_config(self.folder) or self._config_of(checkpoint))
        weights, slots = SavedWeights(checkpoint.tensors, self.folder), defaultdict(list)
        for slot in weights.slots(architecture):
            slots[slot.key].append(slot)
        arrays, parts = weights.tensors, list[Part]()
        # These come first, since they show best that a model is of another kind.
        refuse_leftovers({key: arrays[key] for key in arrays.keys() - slots.keys()}, self.folder)
        for key, own in slots.items():
            tensor = claim(arrays, key, own[0].shape, self.folder)
            for chunk in checkpoint.chunks_of(tensor):
                parts += _parts_in(chunk, checkpoint.array_of(chunk), own)
        return Checkpoint(self.folder, architecture, parts)

    @property
    def _own_folders(self) -> tuple[Path, ...]:
        """megatron-core alone saves to any folder, and then the one above is not the model's."""
        folder = self.folder.resolve()
        above = [folder.parent] if re.fullmatch(rf"iter_\d+|{RELEASE}", folder.name) else []
        return self.folder, self.folder / "tokenizer", *above

    def _open_index(self) -> DistributedCheckpoint:
        if not (path := self.folder / _BACKENDS_FILE).exists():
            raise UserError(
                f"{path} is missing, so this checkpoint is unfinished, or in another format than "
                "torch_dist. Use one that Megatron saved to the end, with --ckpt-format torch_dist."
            )
        for key, value in read_object(path).items():
            if _BACKENDS.get(key, value) != value:
                raise UserError(
                    f"{path}: {key} is {value}, and snakelm reads only {_BACKENDS[key]}. Save it "
                    "again with --ckpt-format torch_dist."
                )
        return DistributedCheckpoint(self.folder)

    def _config_of(self, checkpoint: DistributedCheckpoint) -> ModelConfig:
        """What the checkpoint does not record, model.yaml may, or else the caller."""
        settings, weights = read_settings(checkpoint), SavedWeights(checkpoint.tensors, self.folder)
        family = family_with(weights)
        recorded = {"family": family.name, **weights.sizes()}
        if settings:
            recorded |= _recorded_keys(settings, family, recorded["layers"])
        path, stated = self._read_stated()
        assumed = self.assumed
        if assumed.get("family", family.name) != family.name:  # the caller will name the mistake
            assumed = {key: assumed[key] for key in ("heads", "seq_length") if key in assumed}
        given = assumed | stated | recorded
        if missing := [key for key in family.untold if key not in given]:
            raise _untold(family, missing, path)
        if type(given["heads"]) is int and given["heads"] > 0:  # or else validation says so
            recorded = family.read_shapes(weights, given["heads"]) | recorded
        for key, value in recorded.items():
            if stated.get(key, value) != value:
                raise UserError(
                    f"{path}: {key} is {stated[key]}, and the checkpoint has {value}. Leave it out."
                )
        rows, flags = weights.matrix("tokens")[0], settings.values if settings else {}
        shards = checkpoint.chunks_of(weights.tensors[TOKENS])
        ranks = flags.get("tensor_model_parallel_size") or len(shards)
        vocabulary = {"vocab_size": unpadded_vocabulary(self, flags, ranks, rows)}
        origin = path if stated else settings.origin if settings else self.folder
        config = validate(ModelConfig, assumed | vocabulary | stated | recorded, origin)
        if config.routed_experts:  # which the caller assumed, or model.yaml states
            raise UserError(f"{self.folder} holds a model without experts. Leave `experts` out.")
        if (config.vocab_size or 0) > rows:
            raise UserError(f"{path}: vocab_size is above the checkpoint's {rows}. Leave it out.")
        return config

    def _read_stated(self) -> tuple[Path, dict[str, Any]]:
        """The keys may stand under a heading, as in a run file."""
        paths = (folder / _STATED for folder in self._own_folders)
        if not (path := next(filter(Path.exists, paths), None)):
            return self.folder / _STATED, {}
        values = read_yaml(path)
        values = values["model"] if isinstance(values.get("model"), dict) else values
        return path, {key: value for key, value in values.items() if value is not None}


def _recorded_keys(settings: Settings, family: Family, layers: int) -> dict[str, Any]:
    values: dict[str, Any] = {"norm_epsilon": 1e-5}
    if length := settings.get("seq_length"):  # Bridge's context
        values["seq_length"] = length
    return values | common_keys(settings.values) | family.read_settings(settings, layers)


def _untold(family: Family, keys: list[str], path: Path) -> UserError:
    lines = "".join(f"\n  {key}: ...  # {family.untold[key]}" for key in keys)
    return UserError(
        f"{path.parent} holds a {family.name} model whose settings were not saved, and its shapes "
        f"do not tell all. Write these in {path}, or under `model` in a run file:{lines}"
    )


def _parts_in(chunk: Chunk, array: Array, slots: list[Slot]) -> Iterator[Part]:
    """A chunk may cross layers, and the border between SwiGLU's halves."""
    for slot in slots:
        first = slot.box[0]  # most slots are of other layers, and this is the fast way to tell
        if first.start >= chunk.box[0].stop or first.stop <= chunk.box[0].start:
            continue
        if all(box := overlap(slot.box, chunk.box)):
            within = zip(slices_within(chunk.box, box), array.steps, strict=True)
            skipped = sum(axis.start * step for axis, step in within) * ITEM_BYTES[array.dtype]
            place = slot.place_of(box)
            shape, strides = place.stored_shape, array.steps[-slot.axes :]
            own = replace(array, shape=shape, strides=strides, offset=array.offset + skipped)
            yield Part(place, own)


class TorchDistWriter(Writer):
    """Any layout reads any other's files. A rank of the one written reads whole chunks."""

    title = "Megatron's format"
    families = FAMILIES
    abilities = ("tensor_parallel", "pipeline_parallel")

    @classmethod
    def why_not(cls, config: ModelConfig) -> str | None:
        if config.family in FAMILIES and (key := FAMILIES[config.family].lacks(config)):
            return f"{cls.title} has no form for model.{key}"
        return super().why_not(config)

    def files(self) -> Sequence[Container]:
        chunks, parts = {}, []
        for slot in slots_of(self.architecture, self._flags()["padded_vocab_size"]):
            tensor = Array(slot.key, self.export.dtype_of(slot.name), slot.shape)
            for box in self._boxes_of_ranks(slot):
                chunk = Chunk(tensor, box)
                chunks[chunk.name] = chunk
                parts.append(self.export.plain_part(slot.place_of(box), chunk.name))
        return [
            ChunkFile(Path(RELEASE, f"__{number}_0.distcp"), shard, chunks)
            for number, shard in enumerate(in_shards(parts, self.layout.shard_bytes))
        ]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        import torch

        release = folder / RELEASE
        common = {"args": Namespace(**self._flags()), "checkpoint_version": VERSION, "iteration": 0}
        # Megatron saves each object in a list. Newer releases deprecate common.pt for one of these.
        objects: dict[str, Any] = {key: [None] for key in extra_state_keys(self.architecture)}
        write_index(release, cast(Sequence[ChunkFile], files), objects | {COMMON_OBJECT: [common]})
        with (release / COMMON).open("wb") as file:  # given a path, torch hides a full disk's error
            torch.save(common, file)
        (release / _BACKENDS_FILE).write_bytes(json_bytes(_BACKENDS))
        describe_release(folder, self.config, companions)

    def _flags(self) -> dict[str, Any]:
        return {
            **common_flags(self.config, self.layout, self.export.dtype_of("tokens.weight")),
            **FAMILIES[self.config.family].flags(self.config),
            "add_position_embedding": True,  # their default, even with rotary positions
            "ckpt_format": "torch_dist",
        }

    def _boxes_of_ranks(self, slot: Slot) -> list[Box]:
        if (axis := self.architecture.weights[slot.name].axis) is None:
            return [slot.box]
        axis, ranks = axis + len(slot.box) - slot.axes, self.layout.tensor
        shares = (share_of(slot.box[axis], ranks, rank) for rank in range(ranks))
        return [(*slot.box[:axis], share, *slot.box[axis + 1 :]) for share in shares if share]
