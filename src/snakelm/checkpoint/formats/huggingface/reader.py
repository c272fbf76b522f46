"""Any part of any weight of a Hugging Face folder, as the sharding table describes it."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snakelm.checkpoint.formats.huggingface.config import CONFIG, read_config
from snakelm.checkpoint.formats.huggingface.families import FAMILIES
from snakelm.checkpoint.formats.huggingface.files import weight_files
from snakelm.errors import UserError
from snakelm.models import Box, architecture_of


class HuggingFaceCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = architecture_of(read_config(folder))
        self._family = FAMILIES[self.architecture.config.family]
        self._stored = {
            name.removeprefix(self._family.prefix): tensor
            for path in weight_files(folder)
            for name, tensor in _open(path).items()
            if not name.endswith(self._family.buffers)
        }
        for copy, original in self._family.copies.items():
            if original not in self._stored and copy in self._stored:
                self._stored[original] = self._stored.pop(copy)

    quantization = None

    def read_quantized(self, name: str, box: Box) -> None:
        return None

    def check_weights(self, rank: int = 0, ranks: int = 1) -> None:
        """Hold the files against config.json: every weight, in its shape, and nothing else."""
        remedy = f"Check that {CONFIG} and the weights belong together."
        unused = set(self._stored)
        for name, weight in self.architecture.weights.items():
            theirs, transposed = self._family.place_of(name)
            if theirs not in self._stored:
                raise UserError(f"{self.folder} lacks {theirs}. {remedy}")
            expected = [weight.real_rows or weight.shape[0], *weight.shape[1:]]
            expected = expected[::-1] if transposed else expected
            if (found := _shape(self._stored[theirs])) != expected:
                raise UserError(f"{self.folder}: {theirs} is {found}, not {expected}. {remedy}")
            unused.remove(theirs)
        for theirs in sorted(unused):
            original = self._family.copies.get(theirs)
            if original is None:
                raise UserError(f"{self.folder}: the model has no place for {theirs}. {remedy}")
            if not torch.equal(self._stored[theirs][:], self._stored[original][:]):
                raise UserError(
                    f"{self.folder}: {theirs} differs from {original}, and snakelm implements "
                    "only tied embeddings. Use another model."
                )

    def read(self, name: str, box: Box) -> Tensor:
        weight, (rows, *others) = self.architecture.weights[name], box
        if fused := weight.fused:
            # Their rows are ordered [segment, group, row]: all queries, all keys, all values.
            segment_rows = weight.shape[0] // fused.segments
            size = segment_rows // fused.groups
            group_rows = size * fused.segments
            first, stop = rows.start // group_rows, -(-rows.stop // group_rows)
            segments = [
                self._cut(name, (range(start + first * size, start + stop * size), *others))
                for start in range(0, weight.shape[0], segment_rows)
            ]
            groups = torch.stack([segment.unflatten(0, (-1, size)) for segment in segments], 1)
            return groups.flatten(0, 2).narrow(0, rows.start - first * group_rows, len(rows))
        real = range(weight.real_rows or weight.shape[0])[rows.start : rows.stop]
        values = self._cut(name, (real or range(0), *others))
        if padding := len(rows) - len(real):
            return F.pad(values, [0, 0] * len(others) + [0, padding])
        return values

    def _cut(self, name: str, box: Box) -> Tensor:
        theirs, transposed = self._family.place_of(name)
        index = tuple(slice(axis.start, axis.stop) for axis in box)
        return self._stored[theirs][index[::-1]].T if transposed else self._stored[theirs][index]


def _open(path: Path) -> dict[str, Any]:
    """A file's tensors by name. They are mapped, and read only when sliced."""
    try:
        if path.suffix != ".safetensors":
            return _unpickle(path)
        file = safe_open(path, "pt")
        return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        # The oldest files are not zip archives, and cannot be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, LookupError, ValueError):
        tensors = None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise UserError(
            f"{path} is damaged or holds more than tensors, and snakelm runs no code from a "
            "pickle. Save the model as safetensors."
        )
    return tensors


def _shape(stored: Any) -> list[int]:
    return list(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
