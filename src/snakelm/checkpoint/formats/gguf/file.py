"""The tensors of a GGUF file, and the header before them."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GGMLType
from torch import Tensor

from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.export import Export
from snakelm.checkpoint.formats.gguf.architectures import GgufArchitecture
from snakelm.checkpoint.formats.gguf.vocabulary import Vocabulary
from snakelm.checkpoint.parts import Array, Part, Place, Segments
from snakelm.core.console import warn

_WEIGHT = re.compile(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_FLOATS = {GGMLType.F32: "float32", GGMLType.F16: "float16", GGMLType.BF16: "bfloat16"}
_FLOAT_TYPES = {dtype: kind for kind, dtype in _FLOATS.items()}
_BLOCK_TYPES = {"int8": GGMLType.Q8_0, "int4": GGMLType.Q4_0}
_BLOCK_COLUMNS = 32  # of both


class GgufExport(Export):
    """Each part is an array of bytes, in one of GGML's types.

    A layer's experts are stacked in one tensor, so their parts have keys as in `TENSOR/3`.
    """

    def __init__(self, export: Export, theirs: GgufArchitecture) -> None:
        super().__init__(export.source, export.dtype, export.quantization)
        self.theirs = theirs
        self.types: dict[str, GGMLType] = {}  # by their name for the tensor
        self.main_type = self._type_of("tokens.weight")
        if self.quantization:
            self.main_type = _BLOCK_TYPES[self.quantization]

    def parts(self, vocab_size: int) -> Iterator[Part]:
        """Of the vocabulary's tables, only so many rows."""
        for name, weight in self.architecture.weights.items():
            layer, module, kind = _WEIGHT.findall(_EXPERT.sub("", name))[0]
            expert = "".join(_EXPERT.findall(name)).replace(".", "/")
            box = (range(vocab_size), *weight.whole[1:]) if weight.real_rows else weight.whole
            tensors = self.theirs.modules[module]
            for segment, tensor in enumerate(tensors):
                held = (segment,) if len(tensors) > 1 else ()
                place = Place(name, box, Segments.apart(weight, *held))
                key = f"blk.{layer}.{tensor}.{kind}" if layer else f"{tensor}.{kind}"
                if key not in self.types:
                    self.types[key] = self._type_of(name)
                shape = gguf.quant_shape_to_byte_shape(place.stored_shape, self.types[key])
                yield Part(place, Array(key + expert, "uint8", shape))

    def _type_of(self, name: str) -> GGMLType:
        weight = self.architecture.weights[name]
        if not (weight.quantizable or weight.real_rows):  # llama.cpp adds and scales only in fp32
            return GGMLType.F32
        if not self.quantization or weight.shape[1] % _BLOCK_COLUMNS:
            return _FLOAT_TYPES.get(self.dtype_of(name), GGMLType.F32)
        # At 4 bits the output layer would cost more perplexity than all the others.
        return _BLOCK_TYPES[self.quantization] if weight.quantizable else GGMLType.Q8_0

    def encode(self, part: Part) -> Iterator[Iterator[memoryview]]:
        yield (self._bytes_of(block, part.values).data for block in self.blocks(part))

    def _bytes_of(self, block: Tensor, array: Array) -> np.ndarray:
        if array.key.split(".")[-2] in self.theirs.interleaved:  # [KV head, rows, ...]
            half = self.architecture.config.head_size // 2
            block = block.unflatten(1, (-1, 2, half)).transpose(2, 3)
        kind = self.types[_tensor_of(array)]
        dtype = getattr(torch, _FLOATS.get(kind, "float32"))
        dense = torch.empty(block.shape, dtype=dtype).copy_(block).flatten()
        if kind in _FLOATS:
            return dense.view(torch.uint8).numpy()
        return gguf.quantize(dense.view(-1, block.size(-1)).numpy(), kind).ravel()


def _tensor_of(array: Array) -> str:
    return array.key.partition("/")[0]


class GgufFile(Container):
    def __init__(self, path: Path, export: GgufExport, vocabulary: Vocabulary) -> None:
        self._export, self._vocabulary = export, vocabulary
        super().__init__(path, list(export.parts(vocabulary.size)))
        weights = export.architecture.weights
        matrices = (_tensor_of(p.values) for p in self.parts if weights[p.place.name].quantizable)
        unfit = [key for key in matrices if export.types[key] in _FLOATS]
        if export.quantization and unfit:
            warn(
                f"{len(unfit)} matrices, such as {unfit[0]}, are not quantised, since "
                f"{export.main_type.name} needs rows that are a multiple of {_BLOCK_COLUMNS} long"
            )

    def lay_out(self, arrays: list[Array]) -> dict[str, int]:
        stacks: dict[str, list[Array]] = {}
        for array in arrays:
            stacks.setdefault(_tensor_of(array), []).append(array)
        self._header = self._header_for(
            [
                first if first.key == key else Array(key, "uint8", (1 + len(others), *first.shape))
                for key, (first, *others) in stacks.items()
            ]
        )
        offsets, self._end = {}, len(self._header)
        for stack in stacks.values():
            for array in stack:
                offsets[array.key], self._end = self._end, self._end + array.bytes
            self._end = gguf.GGUFWriter.ggml_pad(self._end, gguf.GGUF_DEFAULT_ALIGNMENT)
        return offsets

    def write_frame(self, file: BinaryIO, crcs: Mapping[str, int]) -> None:
        file.seek(0)
        file.write(self._header)
        file.truncate(self._end)  # the last tensor is padded too

    def _header_for(self, arrays: list[Array]) -> bytes:
        """With the small tables. The library would take each further tensor only as a whole."""
        export, theirs = self._export, self._export.theirs
        tables = {key: table.numpy() for key, table in theirs.tables().items()}
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "header")
            with closing(gguf.GGUFWriter(path, theirs.name)) as file:
                prefix = "ALL" if export.main_type == GGMLType.F32 else "MOSTLY"
                file.add_file_type(gguf.LlamaFileType[f"{prefix}_{export.main_type.name}"])
                file.add_quantization_version(gguf.GGML_QUANT_VERSION)
                theirs.add_settings(file)
                self._vocabulary.add_to(file)
                for key, table in tables.items():
                    file.add_tensor_info(key, table.shape, table.dtype, table.nbytes)
                for array in arrays:
                    kind = export.types[array.key]
                    file.add_tensor_info(array.key, array.shape, np.dtype("u1"), array.bytes, kind)
                file.write_header_to_file()
                file.write_kv_data_to_file()
                file.write_ti_data_to_file()
                for table in tables.values():
                    file.write_tensor_data(table)
            header = path.read_bytes()
        return header + bytes(-len(header) % gguf.GGUF_DEFAULT_ALIGNMENT)
