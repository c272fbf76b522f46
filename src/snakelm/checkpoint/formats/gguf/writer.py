"""Writing a model, with its tokenizer, as one GGUF file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.formats.base import Layout, Writer
from snakelm.checkpoint.formats.gguf.architectures import ARCHITECTURES
from snakelm.config import ModelConfig

if TYPE_CHECKING:
    from snakelm.checkpoint.export import Export

_FILE = Path("model.gguf")


class GgufWriter(Writer):
    title = "GGUF"
    families = frozenset(ARCHITECTURES)
    abilities = ("quantized",)
    keeps_integers = False
    is_read = False
    only_file = _FILE

    @classmethod
    def why_not(cls, config: ModelConfig) -> str | None:
        if reason := super().why_not(config):
            return reason
        lack = ARCHITECTURES[config.family](config).lacks()
        return lack and f"llama.cpp has no {lack}, so a GGUF file would compute another model"

    def __init__(self, export: "Export", layout: Layout, companions: Companions) -> None:
        # Here, so that other conversions do not wait for the gguf package.
        from snakelm.checkpoint.formats.gguf.file import GgufExport, GgufFile
        from snakelm.checkpoint.formats.gguf.vocabulary import Vocabulary

        config = export.architecture.config
        own = GgufExport(export, ARCHITECTURES[config.family](config))
        super().__init__(own, layout)
        self._file = GgufFile(_FILE, own, Vocabulary(self.architecture, companions))

    def files(self) -> Sequence[Container]:
        return [self._file]

    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        """The file's header has said it all."""
