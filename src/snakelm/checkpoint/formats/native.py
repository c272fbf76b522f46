"""Our own format, as a source and a destination of conversions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.containers.safetensors import SafetensorsFile, in_shards
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.manifest import INTEGERS, MANIFEST, SCALES, Manifest, describe_file
from snakelm.checkpoint.parts import Part, Place
from snakelm.config import ModelConfig

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel


class NativeModel(FoundModel):
    marker = MANIFEST

    def read_config(self) -> ModelConfig:
        return Manifest.read(self.folder / MANIFEST).model

    def source_dtype(self) -> str | None:
        state = Manifest.read(self.folder / MANIFEST).state
        return state.source_dtype if state else None

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.native import NativeCheckpoint

        return NativeCheckpoint(self.folder)


class NativeWriter(Writer):
    """Any layout reads any other's files. A rank of the one written reads whole pieces."""

    title = "the native format"
    abilities = ("tensor_parallel", "pipeline_parallel", "quantized")
    equalizes = True

    def files(self) -> Sequence[Container]:
        shards = [
            shard
            for rank in range(self.layout.tensor)
            for shard in in_shards(self._parts_of(rank), self.layout.shard_bytes)
        ]
        return [
            SafetensorsFile(Path(f"model-{number:05d}.safetensors"), shard)
            for number, shard in enumerate(shards)
        ]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        listed = {}
        for file in files:
            starts = {p.values.key: [axis.start for axis in p.place.box] for p in file.parts}
            listed[file.path.name] = describe_file(folder / file.path, starts)
        companions.save(folder)
        listed |= {name: describe_file(folder / name) for name in companions.contents}
        manifest = Manifest(model=self.config, files=listed, quantization=self.export.quantization)
        manifest.write(folder / MANIFEST)

    def _parts_of(self, rank: int) -> Iterator[Part]:
        for name, weight in self.architecture.weights.items():
            place = Place(name, weight.box(self.layout.tensor, rank))
            if (rank and weight.axis is None) or not all(place.box):
                continue
            if self.export.quantizes(name):
                yield self.export.quantized_part(place, name + INTEGERS, name + SCALES)
            else:
                yield self.export.plain_part(place, name)
