"""Prompting through a chat template. Imports no torch."""

from collections.abc import Sequence

from snakelm.config import RunConfig
from snakelm.config.generation import Generation
from snakelm.core.errors import UserError
from snakelm.models import Architecture
from snakelm.models.prompting import Prompting, Run
from snakelm.tokenizers.chat import ChatFormat, Message
from snakelm.tokenizers.chat_template import TemplateProblem
from snakelm.tokenizers.tokenizer import AnyTokenizer


class Chatting(Prompting):
    """A prompt is a user's message, and the text is the assistant's answer alone."""

    def __init__(self, vocab_size: int, chat: ChatFormat, system: str | None = None) -> None:
        super().__init__(vocab_size, chat.tokenizer)
        self.chat, self._opening = chat, [] if system is None else [Message("system", system)]
        self._end_of_turn = set() if chat.end_id is None else {chat.end_id}
        self.end_ids |= self._end_of_turn

    def follow(self, generation: Generation) -> None:
        """A base model's settings often lack the token that ends its template's turns."""
        super().follow(generation)
        self.end_ids |= self._end_of_turn

    @property
    def silent_ids(self) -> set[int]:
        return super().silent_ids | self._end_of_turn

    def encode(self, text: str, earlier: Sequence[Message] = ()) -> list[int]:
        try:
            return self.chat.prompt([*self._opening, *earlier, Message("user", text)])
        except TemplateProblem as problem:
            remedy = "Leave the system message out" if self._opening else "Use another model"
            raise UserError(f"{self.chat.origin} {problem}. {remedy}.") from None

    def arrange(self, prompt: Sequence[int], completion: Sequence[int], final: bool) -> list[Run]:
        return super().arrange(prompt, completion, final)[1:]

    def read_prompt(self, ids: Sequence[int]) -> str:
        return self.decode(ids)


def prompting_of_run(run: RunConfig, model: Architecture, tokenizer: AnyTokenizer) -> Prompting:
    """As far as it is known before the run has a model."""
    chat = ChatFormat.for_training(tokenizer, run.data.chat) if run.data and run.data.chat else None
    if chat and run.inference.chat:
        return Chatting(model.vocab_size, chat, run.inference.system)
    return model.prompting(tokenizer)
