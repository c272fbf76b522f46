"""The native format: pieces of tensors in safetensors files, and a JSON manifest of their places.

Any part of any tensor can be read without a process group, whatever layout wrote it.
"""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from snakelm.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    StoredFile,
    describe_file,
    find_damage,
)
from snakelm.data.tokenizer import tokenizer_files
from snakelm.errors import UserError
from snakelm.files import flush_to_disk
from snakelm.models import Box, architecture_of
from snakelm.models.architecture import overlap, slices_within

# A part of a tensor, and where in the whole one it belongs.
Piece = tuple[Box, Tensor]


class NativeCheckpoint:
    """Reads weights by name, and optimiser state as `NAME/exp_avg` and `NAME/exp_avg_sq`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder / MANIFEST)
        self.architecture = architecture_of(self.manifest.model)
        self._opened: dict[str, Any] = {}
        self._pieces: dict[str, list[tuple[str, list[int]]]] = defaultdict(list)
        for file, stored in self.manifest.files.items():
            for name, start in stored.starts.items():
                self._pieces[name].append((file, start))

    quantization = None

    def read_quantized(self, name: str, box: Box) -> None:
        return None

    def check_weights(self, rank: int = 0, ranks: int = 1) -> None:
        """Hold everything but the optimiser's files against its checksum."""
        files = [f for f in self.manifest.files.items() if not f[0].startswith("optimizer-")]
        if damage := find_damage(self.folder, files[rank::ranks]):
            raise UserError(f"{damage}. Use an earlier checkpoint.")

    def read(self, name: str, box: Box) -> Tensor:
        shape = [len(indices) for indices in box]
        values, filled = torch.empty(shape), 0
        for file, start in self._pieces[name]:
            if any(first >= indices.stop for first, indices in zip(start, box, strict=True)):
                continue
            if file not in self._opened:
                self._opened[file] = safe_open(self.folder / file, "pt")
            stored = self._opened[file].get_slice(name)
            held = tuple(range(a, a + n) for a, n in zip(start, stored.get_shape(), strict=True))
            if all(common := overlap(box, held)):
                part = stored[slices_within(held, common)]
                values = values.to(part.dtype)
                values[slices_within(box, common)] = part
                filled += part.numel()
        if filled != values.numel():
            raise UserError(f"{self.folder} lacks part of {name}. Use an earlier checkpoint.")
        return values


def write_pieces(path: Path, pieces: Mapping[str, Piece]) -> StoredFile:
    """Write one file of a checkpoint: `model-*.safetensors` or `optimizer-*.safetensors`."""
    try:
        save_file({name: values.contiguous() for name, (_, values) in pieces.items()}, path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors makes the file private, whatever the umask. Colleagues share checkpoints.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush_to_disk(path)
    return describe_file(path, {name: [a.start for a in box] for name, (box, _) in pieces.items()})


def copy_tokenizer(source: Path, folder: Path) -> dict[str, StoredFile]:
    """Make a checkpoint whole by itself. `source` is a folder that `Tokenizer.save` wrote."""
    names = tokenizer_files(source)
    for name in names:
        flush_to_disk(Path(shutil.copyfile(source / name, folder / name)))
    return {name: describe_file(folder / name) for name in names}
