"""Conversations as token ids, and which of those the assistant writes.

A turn is learnt as it will be generated: its context is the prompt that the template makes of the
messages before it, and its answer is what the template adds to that, up to the end-of-turn token.
"""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import tokenizers

from snakelm.config.chat import DEFAULT_TEMPLATE, ChatConfig
from snakelm.core.errors import UserError
from snakelm.tokenizers.chat_template import ChatTemplate, TemplateProblem
from snakelm.tokenizers.encoders import describe_for_documents
from snakelm.tokenizers.files import own_settings, replace_surrogates
from snakelm.tokenizers.icetk import IceTokenizer
from snakelm.tokenizers.pieces import PieceTokenizer
from snakelm.tokenizers.tokenizer import AnyTokenizer, Tokenizer

OTHER_TEMPLATE = "Name another with data.chat.template"
_MOST_REMEMBERED = 1024  # orders of roles
_TRIAL = ("What is 1 + 1?", "It is 2.")


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str
    is_learnt: bool = False


class ChatFormat:
    """A tokenizer with its chat template.

    A control token that the template writes is that token, and one in a message is text. To tell
    them apart, the template's get aliases that no message can hold, and only those are tokens.
    """

    def __init__(self, tokenizer: Tokenizer, origin: str = "the model's chat template") -> None:
        assert tokenizer.chat_template is not None
        self.tokenizer, self.origin = tokenizer, origin
        self._template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens())
        self._nonce = secrets.randbits(128)
        self._shown_roles: set[tuple[str, ...]] = set()
        trial = [
            {"role": "user", "content": _TRIAL[0]},
            {"role": "assistant", "content": _TRIAL[1]},
        ]
        try:
            self._trial = self._template.render(trial)
            self._check_shown(trial)
        except TemplateProblem as problem:
            raise UserError(f"{origin} {problem} on one question and its answer.") from None
        closing = self._trial.rpartition(_TRIAL[1])[2]
        self._controls = _control_tokens(tokenizer, self._trial.partition(_TRIAL[0])[0] + closing)
        names = sorted(self._controls, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, names)) or "(?!)")
        end = self._names.search(closing)
        self.end_token = end[0] if end else None  # of the assistant's turn
        self.end_id = self._controls[end[0]] if end else None
        self._closing = closing[end.start() :] if end else ""

    @classmethod
    def for_training(cls, tokenizer: AnyTokenizer, chat: ChatConfig) -> "ChatFormat":
        """With the run's template, or else the tokenizer's, or else the default."""
        tokenizer = _as_in_transformers(tokenizer)
        if (template := chat.read_template()) is not None:
            found = cls(tokenizer.with_chat_template(template), f"the template in {chat.template}")
        elif tokenizer.chat_template is not None:
            found = cls(tokenizer)
        else:
            default = tokenizer.with_chat_template(_default_template(tokenizer))
            found = cls(default, "snakelm's default chat template")
        if found.end_token is None:
            raise UserError(
                f"{found.origin} ends the assistant's turn with no special token, so the model "
                f"could not learn to stop. {OTHER_TEMPLATE}."
            )
        return found

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant answers. It may raise TemplateProblem."""
        shown = self._escaped(messages)
        self._check_shown(shown, as_prompt=True)
        text = self._with_aliases(self._template.render(shown, as_prompt=True))
        backend, ids = self._encoder
        return ids[backend.encode(replace_surrogates(text), add_special_tokens=False).ids].tolist()

    def turns(self, messages: Sequence[Message]) -> list[str]:
        """Contexts and answers in turn, for `encode`. It may raise TemplateProblem.

        What follows the last answer, and then an empty one, end a sequence. Where the template
        rewrites an answer once another follows, as Qwen3's drops the reasoning, a new one begins.
        """
        shown = self._escaped(messages)
        learnt = [at for at, message in enumerate(messages) if message.is_learnt]
        self._check_shown(shown[: learnt[-1] + 1])
        sequences: list[tuple[str, list[int]]] = []  # each text, and where its answers lie
        for at in learnt:
            prompt = self._template.render(shown[:at], as_prompt=True)
            text = self._template.render(shown[: at + 1])
            if not (text.startswith(prompt) and text[len(prompt) :].endswith(self._closing)):
                raise TemplateProblem(
                    f"does not write message {at + 1} after the prompt that it makes for it"
                )
            cuts = [len(prompt), len(text) - len(self._closing) + len(self.end_token or "")]
            if sequences and prompt.startswith(sequences[-1][0][: sequences[-1][1][-1]]):
                cuts = sequences.pop()[1] + cuts
            sequences.append((text, cuts))
        return [
            self._with_aliases(text[start:stop])
            for text, cuts in sequences
            for start, stop in pairwise([0, *cuts, len(text), len(text)])
        ]

    def encode(self, sequences: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """All their ids, and how many each context and answer has. A sequence is encoded whole."""
        backend, true_ids = self._encoder
        rows = backend.encode_batch(list(map("".join, sequences)), add_special_tokens=False)
        all_ids, lengths = [], []
        for pieces, row in zip(sequences, rows, strict=True):
            ids, (starts, stops) = np.array(row.ids), np.array(row.offsets).T
            opening, closing = np.cumsum(list(map(len, pieces[:-2]))).reshape(-1, 2).T
            # A token across the border is the answer's, unless it is one that swallows spaces.
            first, last = stops.searchsorted(opening, "right"), starts.searchsorted(closing)
            first += (true_ids[ids[first]] != ids[first]) & (starts[first] < opening)
            answers = np.stack([np.minimum(first, last - 1), last], 1).ravel()
            lengths.append(np.diff([0, *answers, len(ids), len(ids)]))
            all_ids.append(true_ids[ids])
        return np.concatenate(all_ids), np.concatenate(lengths)

    @cached_property
    def _encoder(self) -> tuple[tokenizers.Tokenizer, np.ndarray]:
        """One that knows control tokens only by their aliases, and the true id of each of its."""
        description, added = describe_for_documents(self.tokenizer), self.tokenizer.added_tokens()
        for token in description["added_tokens"]:
            token["special"] |= token["id"] in self._controls.values()
        backend = tokenizers.Tokenizer.from_buffer(orjson.dumps(description))
        backend.post_processor = None  # it may trim the offsets
        backend.encode_special_tokens = True
        aliases = {self._with_aliases(name): number for name, number in self._controls.items()}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    alias, lstrip=added[n].lstrip, rstrip=added[n].rstrip, normalized=False
                )
                for alias, n in aliases.items()
            ]
        )
        vocabulary = backend.get_vocab()
        ids = np.arange(max(vocabulary.values()) + 1)
        ids[[vocabulary[alias] for alias in aliases]] = list(aliases.values())
        tried = backend.encode(self._with_aliases(self._trial), add_special_tokens=False).ids
        if ids[tried].tolist() != self.tokenizer.encode(self._trial):
            raise UserError(
                f"the tokenizer splits or normalises the special tokens of {self.origin}, so "
                "transformers would give other ids than snakelm. In a copy of it, turn off "
                "split_special_tokens, and `normalized` for those tokens."
            )
        return backend, ids

    def _escaped(self, messages: Sequence[Message]) -> list[dict[str, str]]:
        """With a mark in each control token's name, which `_with_aliases` takes out again."""
        shown = []
        for role, content, _ in messages:
            while self._names.search(content):  # names may overlap
                content = self._names.sub(
                    lambda m: f"{m[0][0]}\0{self._nonce}\0{m[0][1:]}", content
                )
            shown.append({"role": role, "content": content})
        return shown

    def _with_aliases(self, text: str) -> str:
        text = self._names.sub(lambda name: f"<{self._nonce}:{self._controls[name[0]]}>", text)
        return text.replace(f"\0{self._nonce}\0", "")

    def _check_shown(self, messages: Sequence[dict[str, str]], as_prompt: bool = False) -> None:
        """Some templates pass over a role that they do not know, or do not expect there."""
        if (roles := tuple(message["role"] for message in messages)) in self._shown_roles:
            return
        trial = [
            {"role": role, "content": f"{self._nonce}.{n}."} for n, role in enumerate(roles, 1)
        ]
        text = self._template.render(trial, as_prompt)
        shown = set(re.findall(rf"{self._nonce}\.\d+\.", text))
        for number, message in enumerate(trial, 1):
            if message["content"] not in shown:
                raise TemplateProblem(f"leaves out message {number} ({message['role']})")
        if len(self._shown_roles) < _MOST_REMEMBERED:  # a server's clients could send any number
            self._shown_roles.add(roles)


def _control_tokens(tokenizer: Tokenizer, frame: str) -> dict[str, int]:
    """The special tokens, and other added ones with which the template opens and closes turns."""
    special = set(tokenizer.special_names())
    return {
        token.content: number
        for number, token in tokenizer.added_tokens().items()
        if token.content in special or (token.content in frame and len(token.content.strip()) > 1)
    }


def _as_in_transformers(tokenizer: AnyTokenizer) -> Tokenizer:
    """A template is part of the files that transformers reads."""
    if isinstance(tokenizer, IceTokenizer):
        raise UserError("icetk has no chat template, and cannot take one. Use another tokenizer.")
    if isinstance(tokenizer, PieceTokenizer):
        backend, end = tokenizers.Tokenizer.from_str(tokenizer.to_json()), tokenizer.end_token
        return Tokenizer(backend, end, Path(), own_settings(end))
    return tokenizer


def _default_template(tokenizer: Tokenizer) -> str:
    names = tokenizer.spell(tokenizer.template.before), tokenizer.end_token
    start, end = (json.dumps(name, ensure_ascii=False) for name in names)
    return f"{{%- set start, end = {start}, {end} %}}\n{DEFAULT_TEMPLATE}"
