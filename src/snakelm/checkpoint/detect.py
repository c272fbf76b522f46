"""From what a user calls a model to its files and their format. Only `open` imports torch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from snakelm.checkpoint.formats.huggingface.config import CONFIG, read_config
from snakelm.checkpoint.formats.huggingface.files import download
from snakelm.checkpoint.manifest import MANIFEST, Manifest, list_checkpoints
from snakelm.config import ModelConfig, RunFolder
from snakelm.data.tokenizer import AnyTokenizer, has_tokenizer, load_tokenizer
from snakelm.errors import UserError

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class FoundModel(ABC):
    """A folder in one of the formats. It is cheap to make, and to send to ranks."""

    marker: ClassVar[str]  # the file that tells this format from the others

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @abstractmethod
    def read_config(self) -> ModelConfig: ...

    @abstractmethod
    def open(self) -> "StoredModel": ...

    def load_tokenizer(self) -> AnyTokenizer | None:
        return load_tokenizer(self.folder) if has_tokenizer(self.folder) else None

    @property
    def run_folder(self) -> RunFolder | None:
        """The run whose export or checkpoint this is."""
        folder = self.folder.resolve()
        if (run := RunFolder(folder.parent)).model == folder:
            return run
        run = RunFolder(folder.parent.parent)
        return run if run.checkpoints == folder.parent else None


class _Native(FoundModel):
    marker = MANIFEST

    def read_config(self) -> ModelConfig:
        return Manifest.read(self.folder / MANIFEST).model

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.native import NativeCheckpoint

        return NativeCheckpoint(self.folder)


class _HuggingFace(FoundModel):
    marker = CONFIG

    def read_config(self) -> ModelConfig:
        return read_config(self.folder)

    def open(self) -> "StoredModel":
        from snakelm.checkpoint.formats.huggingface.reader import HuggingFaceCheckpoint

        return HuggingFaceCheckpoint(self.folder)


_FORMATS: tuple[type[FoundModel], ...] = (_Native, _HuggingFace)


def find_model(source: str | Path, assumed: Mapping[str, Any] = {}) -> FoundModel:
    """`source` is a model's folder, a `checkpoints/` or run folder, or a name on the hub."""
    path = Path(source).expanduser()
    if path.is_file():
        raise UserError(f"{path} is a file. Give the model's folder.")
    if not path.exists():
        # results/dmeo has the form of a hub name too, but is a slip if results/ is here.
        local = isinstance(source, Path) or (len(path.parts) > 1 and path.parent.is_dir())
        if local or not _HUB_NAME.fullmatch(str(source)):
            raise UserError(f"there is no folder {path}. Check the path.")
        return _HuggingFace(download(str(source)))

    run = RunFolder(path)
    checkpoints = list_checkpoints(path) or list_checkpoints(run.checkpoints)
    for folder in (path, *list(checkpoints.values())[-1:], run.model):
        for kind in _FORMATS:
            if (folder / kind.marker).is_file():
                return kind(folder)
    raise UserError(
        f"{path} holds no model. Give a run that has saved a checkpoint, or a folder with "
        f"{' or '.join(kind.marker for kind in _FORMATS)}."
    )
