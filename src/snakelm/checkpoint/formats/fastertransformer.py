"""FasterTransformer's layout for GLM: a file without a header for each part of each weight."""

import configparser
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.formats.base import FoundModel, Writer
from snakelm.checkpoint.formats.megatron_style import (
    NOTES,
    Notes,
    count_layers,
    glm_config,
    noted_config,
    refuse_experts,
    their_name,
)
from snakelm.checkpoint.parts import ITEM_BYTES, Array, Part, Place, Segments
from snakelm.config import ModelConfig
from snakelm.core.errors import UserError
from snakelm.models import Architecture, architecture_of

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

_EMBEDDING = "model.wte.bin"
_SETTINGS = "config.ini"
_DTYPES = {"fp16": "float16", "fp32": "float32"}
_KEYS = {  # Megatron's flags, which FasterTransformer's converter copies to config.ini
    "layers": "num_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "seq_length": "max_position_embeddings",
    "vocab_size": "padded_vocab_size",
}


def _places(architecture: Architecture, ranks: int) -> dict[str, Place]:
    """By file. The two halves of GeGLU have one each, and so has every copy of a weight."""
    config = architecture.config
    box = (range(config.vocab_size or 0), range(config.hidden_size))
    places = {_EMBEDDING: Place("tokens.weight", box)}
    for rank in range(ranks):
        for name, weight in architecture.weights.items():
            if name == "tokens.weight":
                continue
            halves = {".1": (0,), ".2": (1,)} if weight.fused and ".mlp." in name else {"": ()}
            for suffix, held in halves.items():
                places[f"model.{their_name(name)}.{rank}{suffix}.bin"] = Place(
                    name,
                    weight.box(ranks, rank),
                    Segments.apart(weight, *held),
                    transposed=len(weight.shape) == 2,
                )
    return places


class _Survey(NamedTuple):
    config: ModelConfig
    ranks: int
    dtype: str
    sizes: dict[str, int]  # by file


class FasterTransformerModel(FoundModel):
    marker = f"N-gpu/{_EMBEDDING}"
    nested = True

    @classmethod
    def locate(cls, folder: Path) -> list[Path]:
        places = (folder, *sorted(folder.glob("*-gpu")))
        return [place for place in places if any(place.glob("model.layers.*.bin"))]

    def read_config(self) -> ModelConfig:
        return noted_config(self.folder) or self._survey().config

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.reading import Checkpoint

        config, ranks, dtype, sizes = self._survey()
        architecture, parts = architecture_of(config), []
        for name, place in _places(architecture, ranks).items():
            array = Array(name, dtype, place.stored_shape, self.folder / name)
            if name not in sizes:
                raise UserError(f"{array.file} is missing. Copy or convert it again.")
            if (size := sizes.pop(name)) != array.bytes:
                raise UserError(
                    f"{array.file} has {size} bytes instead of {array.bytes}. Copy or convert it "
                    "again."
                )
            parts.append(Part(place, array))
        if sizes:
            raise UserError(f"the model has no place for {self.folder / min(sizes)}. Move it away.")
        return Checkpoint(self.folder, architecture, parts)

    def _survey(self) -> _Survey:
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("model.*.bin")}
        refuse_experts(sorted(sizes), self.folder)
        settings = self._read_settings()
        dtype = _DTYPES.get(spelling := settings.get("weight_data_type", "fp16"))
        if dtype is None:
            raise UserError(
                f"{self.folder / _SETTINGS}: weight_data_type is {spelling}. Use fp16 or fp32."
            )

        def elements(kind: str) -> int:
            """In most files of a kind, so that one that is cut off does not decide."""
            found = Counter(size for name, size in sizes.items() if re.search(kind, name) and size)
            if not found:
                raise UserError(
                    f"{self.folder} lacks files of FasterTransformer's layout for GLM, such as "
                    f"those matching {kind}. Copy or convert it again."
                )
            return math.ceil(found.most_common(1)[0][0] / ITEM_BYTES[dtype])

        hidden = elements("layernorm")
        ranks = max(1, round(3 * hidden / elements("query_key_value.bias")))
        if named := re.fullmatch(r"([1-9]\d*)-gpu", self.folder.resolve().name):
            ranks = int(named[1])
        recorded = {
            "layers": count_layers(sizes),
            "hidden_size": hidden,
            "ffn_size": elements(r"dense_h_to_4h.bias.\d+.[12].bin") * ranks,
            "vocab_size": math.ceil(elements(_EMBEDDING) / hidden),
        }
        for ours, theirs in _KEYS.items():
            if settings.get(theirs, "").isdecimal():
                recorded[ours] = int(settings[theirs])
        config = noted_config(self.folder) or glm_config(recorded, self.assumed, ranks, self.folder)
        return _Survey(config, ranks, dtype, sizes)

    def _read_settings(self) -> dict[str, str]:
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            parser.read(self.folder / _SETTINGS, encoding="utf-8")
        except (configparser.Error, UnicodeDecodeError):
            raise UserError(f"{self.folder / _SETTINGS} is no INI file. Copy it again.") from None
        return dict(parser["gpt"]) if "gpt" in parser else {}


class FasterTransformerWriter(Writer):
    """Every pipeline layout reads the same files."""

    title = "FasterTransformer"
    families = ("glm",)
    abilities = ("tensor_parallel", "pipeline_parallel")
    dtype = "fp16"

    def files(self) -> Sequence[Container]:
        if self.export.dtype_of("tokens.weight") not in _DTYPES.values():
            raise UserError(f"{self.title}'s files hold only fp16 or fp32. Change --dtype.")
        return [
            Container(self._folder / name, [self.export.plain_part(place, name)])
            for name, place in _places(self.architecture, self.layout.tensor).items()
        ]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        spellings = {dtype: spelling for spelling, dtype in _DTYPES.items()}
        settings = {theirs: getattr(self.config, ours) for ours, theirs in _KEYS.items()} | {
            "max_position_embeddings": self.config.context_length,
            "ffn_hidden_size": self.config.ffn_size,
            "infer_gpu_num": self.layout.tensor,
            "weight_data_type": spellings[self.export.dtype_of("tokens.weight")],
        }
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        (folder / self._folder / _SETTINGS).write_text(f"[gpt]\n{lines}")
        Notes(model=self.config).write(folder / self._folder / NOTES)
        companions.save(folder)

    @property
    def _folder(self) -> Path:
        return Path(f"{self.layout.tensor}-gpu")
