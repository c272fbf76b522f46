"""What goes wherever a model's weights go: its tokenizer and its generation settings."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from snakelm.config.generation import Generation
from snakelm.core.errors import UserError
from snakelm.tokenizers.files import json_bytes, read_object, write_contents
from snakelm.tokenizers.tokenizer import AnyTokenizer, Tokenizer

GENERATION_FILE = "generation_settings.json"  # in every format but Hugging Face's


@dataclass(frozen=True)
class Companions:
    tokenizer: AnyTokenizer | None = None
    generation: Generation | None = None  # a model that was trained here from the start has none

    def with_tokenizer(self, tokenizer: AnyTokenizer, vocab_size: int) -> "Companions":
        """One that the user names. Its end token counts if the model names none."""
        if (generation := self.generation) is None:
            return Companions(tokenizer)
        if tokenizer.has_end and not generation.end_ids(vocab_size):
            generation = generation.also_ending_at(tokenizer.end_id, vocab_size)
        return Companions(tokenizer, generation.model_copy(update={"own_tokenizer": False}))

    def extended(self, before: int, context: int) -> "Companions":
        """For a model whose context has grown: without the limits that stood for the old one."""
        tokenizer, generation = self.tokenizer, self.generation
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.for_context(context)
        if generation and generation.keys.get("max_length") == before:
            keys = generation.keys | {"max_length": context}
            generation = generation.model_copy(update={"keys": keys})
        return Companions(tokenizer, generation)

    @cached_property
    def contents(self) -> dict[str, bytes]:
        files = self.tokenizer.contents() if self.tokenizer else {}
        if self.generation:
            files[GENERATION_FILE] = json_bytes(self.generation.model_dump())
        return files

    def save(self, folder: Path) -> None:
        write_contents(folder, self.contents)


def read_generation(path: Path) -> Generation:
    try:
        return Generation.model_validate(read_object(path) | {"origin": path})
    except ValidationError:
        raise UserError(f"{path} is damaged. Copy or convert the model again.") from None
