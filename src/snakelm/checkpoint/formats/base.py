"""What a format provides: a FoundModel to read it, and a Writer. Neither imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from snakelm.checkpoint.companions import GENERATION_FILE, Companions, read_generation
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.containers.safetensors import SHARD_BYTES
from snakelm.config import ModelConfig, RunFolder
from snakelm.config.generation import Generation
from snakelm.core.errors import UserError
from snakelm.models import family_of
from snakelm.tokenizers.tokenizer import AnyTokenizer, has_tokenizer, load_tokenizer, open_tokenizer

if TYPE_CHECKING:
    from snakelm.checkpoint.export import Export
    from snakelm.models.weights import StoredModel


class FoundModel(ABC):
    """A folder in one of the formats. It is cheap to make, and to send to ranks."""

    marker: ClassVar[str]  # the file that tells this format from the others
    nested: ClassVar[bool] = False  # whether the weights lie one folder below the model's own

    def __init__(self, folder: Path, assumed: Mapping[str, Any] = {}) -> None:
        self.folder = folder  # of the weights
        self.assumed = {key: value for key, value in assumed.items() if value is not None}
        if context := self.assumed.pop("max_positions", None):  # files record only one length
            self.assumed["seq_length"] = context

    @classmethod
    def locate(cls, folder: Path) -> list[Path]:
        """The folders of weights in this format that `folder` stands for."""
        return [folder] if (folder / cls.marker).is_file() else []

    @abstractmethod
    def read_config(self) -> ModelConfig: ...

    @abstractmethod
    def open(self) -> "StoredModel":
        """Reads no weights. Call `check_weights` before trusting them."""

    def source_dtype(self) -> str | None:
        """For fp32 master weights that were tuned from narrower ones, the dtype of those."""
        return None

    def load_tokenizer(self) -> AnyTokenizer | None:
        return next(map(load_tokenizer, filter(has_tokenizer, self._own_folders)), None)

    def load_generation(self) -> Generation | None:
        paths = (folder / GENERATION_FILE for folder in self._own_folders)
        return next(map(read_generation, filter(Path.is_file, paths)), None)

    def load_companions(self, tokenizer: Path | None = None) -> Companions:
        """With the tokenizer at that path, or else with the model's own, if it has one."""
        if tokenizer is None:
            return Companions(self.load_tokenizer(), self.load_generation())
        named, config = open_tokenizer(tokenizer), self.read_config()
        assert config.vocab_size is not None
        if (needed := family_of(config).vocab_size_for(named.vocab_size)) > config.vocab_size:
            raise UserError(
                f"{tokenizer} needs a vocabulary of {needed}, and {self.folder} has "
                f"{config.vocab_size}. Name the tokenizer that the model was trained with."
            )
        return Companions(None, self.load_generation()).with_tokenizer(named, config.vocab_size)

    @property
    def _own_folders(self) -> tuple[Path, ...]:
        return (self.folder, self.folder.resolve().parent) if self.nested else (self.folder,)

    @property
    def run_folder(self) -> RunFolder | None:
        """The run whose export or checkpoint this is."""
        folder = self.folder.resolve().parent if self.nested else self.folder.resolve()
        if (run := RunFolder(folder.parent)).model == folder:
            return run
        run = RunFolder(folder.parent.parent)
        return run if run.checkpoints == folder.parent else None


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    shard_bytes: int = SHARD_BYTES  # where a format leaves the size of its files to us


class Writer(ABC):
    title: ClassVar[str]
    families: ClassVar[Collection[str] | None] = None  # that it can hold; None for all
    abilities: ClassVar[Collection[str]] = ()  # of tensor_parallel, pipeline_parallel, quantized
    equalizes: ClassVar[bool] = False  # before it quantises, as loading does
    dtype: ClassVar[str | None] = None  # if its program loads only one
    successor: ClassVar[str | None] = None  # the format that takes the families that it cannot hold
    keeps_integers: ClassVar[bool] = True  # of a quantised source, if it has a quantised form
    is_read: ClassVar[bool] = True  # whether snakelm also reads the format
    only_file: ClassVar[Path | None] = None  # if the destination is to be this, and no folder

    def __init__(
        self, export: "Export", layout: Layout, companions: Companions | None = None
    ) -> None:
        """`companions` are for a format that holds them in one file with the weights."""
        self.export, self.layout = export, layout
        self.architecture, self.config = export.architecture, export.architecture.config

    @classmethod
    def why_not(cls, config: ModelConfig) -> str | None:
        """What keeps it from holding this model, if anything."""
        if cls.families is None or config.family in cls.families:
            return None
        return f"{cls.title} cannot hold a {config.family} model"

    @abstractmethod
    def files(self) -> Sequence[Container]:
        """Where each part of each weight goes. Nothing is written yet."""

    @abstractmethod
    def describe(self, folder: Path, files: Sequence[Container], companions: Companions) -> None:
        """Add the small files, once `files` are whole."""
