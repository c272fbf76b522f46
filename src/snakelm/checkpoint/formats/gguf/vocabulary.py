"""The tokenizer's keys of a GGUF file: its tokens, where texts begin and end, and how to chat."""

import json
from contextlib import suppress

from gguf import GGUFWriter, TokenType

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.formats.gguf.rules import BYTE_TOKEN, refuse, rules_of
from snakelm.config.generation import GenerationKeys
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.models import Architecture
from snakelm.tokenizers.chat import ChatFormat
from snakelm.tokenizers.icetk import IceTokenizer
from snakelm.tokenizers.pieces import PieceTokenizer
from snakelm.tokenizers.tokenizer import Tokenizer


class Vocabulary:
    def __init__(self, architecture: Architecture, companions: Companions) -> None:
        tokenizer, generation = companions.tokenizer, companions.generation
        if tokenizer is None:
            raise UserError("a GGUF file must hold a tokenizer. Name one with --tokenizer.")
        if isinstance(tokenizer, IceTokenizer):
            refuse("icetk's rules")
        self._tokenizer, self._description = tokenizer, json.loads(tokenizer.to_json())
        scores = tokenizer.scores() if isinstance(tokenizer, PieceTokenizer) else None
        self._rules, self._ids = rules_of(self._description, scores), tokenizer.vocabulary()
        self._keys = generation.parsed() if generation else GenerationKeys()

        prompting = architecture.prompting(tokenizer)
        if generation:
            prompting.follow(generation)
        self._ends = sorted(prompting.end_ids)
        self._named: dict[str, int | None] = {}
        self._chat_template = None
        if isinstance(tokenizer, Tokenizer):
            self._named = {k: self._ids.get(name) for k, name in tokenizer.named_tokens().items()}
            self._chat_template = tokenizer.chat_template
            if self._chat_template:
                with suppress(UserError):  # llama.cpp may run a template that we cannot
                    if (end_of_turn := ChatFormat(tokenizer).end_id) is not None:
                        self._ends.append(end_of_turn)
        # Rows that no token stands for are left out, or llama.cpp would sample them.
        needed = max([tokenizer.vocab_size, *(end + 1 for end in self._ends)])
        self.size = min(needed, architecture.vocab_size)

    def add_to(self, file: GGUFWriter) -> None:
        rules, keys = self._rules, self._keys
        file.add_vocab_size(self.size)
        file.add_tokenizer_model(rules.model)
        file.add_tokenizer_pre(rules.pre)
        self._add_tokens(file)
        file.add_token_merges(rules.merges)
        file.add_add_space_prefix(rules.adds_space)
        file.add_remove_extra_whitespaces(rules.squeezes_spaces)
        file.add_precompiled_charsmap(rules.character_map)
        file.add_bool("tokenizer.ggml.clean_spaces", False)
        self._add_start_and_ends(file)
        if self._chat_template:
            file.add_chat_template(self._chat_template)
        if keys.temperature is not None:
            file.add_sampling_temp(keys.temperature)
        if keys.top_k is not None:
            file.add_sampling_top_k(keys.top_k)
        if keys.top_p is not None:
            file.add_sampling_top_p(keys.top_p)

    def _add_tokens(self, file: GGUFWriter) -> None:
        model, scores = self._description["model"], self._rules.scores
        names = {number: name for name, number in self._ids.items()}
        kinds = dict.fromkeys(names, TokenType.NORMAL)
        if model.get("byte_fallback"):
            kinds |= {n: TokenType.BYTE for n, name in names.items() if BYTE_TOKEN.fullmatch(name)}
        for token in self._description["added_tokens"]:
            kinds[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        unknown = model.get("unk_id", self._ids.get(model.get("unk_token")))
        if unknown is not None:
            kinds[unknown] = TokenType.UNKNOWN
            file.add_unk_token_id(unknown)
        tokens = [names.get(number, f"[PAD{number}]") for number in range(self.size)]
        file.add_token_list(tokens)
        file.add_token_types([int(kinds.get(n, TokenType.UNUSED)) for n in range(self.size)])
        if scores:
            file.add_token_scores([float(scores.get(token, 0)) for token in tokens])

    def _add_start_and_ends(self, file: GGUFWriter) -> None:
        """Without these keys, llama.cpp takes fixed ids that may be any tokens."""
        before, after = self._tokenizer.template
        if len(before) > 1 or len(after) > 1 or not set(after) <= set(self._ends):
            refuse(f"a post_processor that puts the ids {[*before]} and {[*after]} around a text")
        # Its chat templates get these two as `bos_token` and `eos_token`.
        named_end = self._named.get("eos_token")
        is_used = named_end in self._ends or "eos_token" in (self._chat_template or "")
        ends = self._known(*after, named_end if is_used else None, *self._ends)
        if not ends:
            raise UserError(
                "the model names no token that ends a text, which llama.cpp needs. Set "
                "eos_token_id in a copy's generation_config.json."
            )
        starts = self._known(*before, self._named.get("bos_token"), self._keys.bos_token_id, *ends)
        file.add_bos_token_id(starts[0])
        file.add_add_bos_token(bool(before))
        file.add_add_eos_token(bool(after))
        roles = (file.add_eos_token_id, file.add_eot_token_id, file.add_eom_token_id)
        for add, end in zip(roles, ends, strict=False):
            add(end)
        file.add_array("tokenizer.ggml.eos_token_ids", ends)  # Ollama's
        if further := ends[len(roles) :]:
            warn(f"llama.cpp takes {len(roles)} end tokens, and may not stop at the ids {further}")

    def _known(self, *ids: int | None) -> list[int]:
        return [n for n in dict.fromkeys(ids) if n is not None and 0 <= n < self.size]
