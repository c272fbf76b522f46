"""transformers' tokenizer classes, and which of them a folder gets.

In version 5, a class takes only the vocabulary and the template from a tokenizer.json. It has its
own rules for normalising, splitting and decoding, and these replace the file's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from snakelm.core.errors import UserError
from snakelm.tokenizers.files import DEFAULT_END_TOKEN, PLAIN_CLASS, Vocabulary
from snakelm.tokenizers.settings import Settings

_SPACE = "\u2581"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@dataclass(frozen=True)
class TokenizerClass:
    name: str
    model: str  # the kind of vocabulary that it takes
    files: tuple[str, ...]  # that hold one, where there is no tokenizer.json
    build: Callable[[Vocabulary, Settings], Tokenizer]
    roles: Mapping[str, str]  # its special tokens, unless the settings name others
    finish: Callable[[Tokenizer, Settings], None] | None = None  # once all tokens have their ids
    keys: Mapping[str, Any] = field(default_factory=dict)  # its other defaults


def byte_level(vocabulary: Vocabulary, add_prefix_space: bool = False) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary.tokens, list(vocabulary.merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def set_template(backend: Tokenizer, before: object | None, after: object | None) -> None:
    """Put the token `before` and the token `after` around every text."""
    marks = {name: str(token) for name, token in (("before", before), ("after", after)) if token}
    single = [part for part in ("before", "$A", "after") if part == "$A" or part in marks]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{part.replace('$A', '$B')}:1" for part in single)],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(text)], "tokens": [text]}
            for name, text in marks.items()
        ],
    )


def sentinels(settings: Settings) -> list[str]:
    count = settings.keys.get("extra_ids", 100)
    if not isinstance(count, int):
        raise UserError(f"{settings.path}: extra_ids should be a number. Correct it.")
    return [f"<extra_id_{number}>" for number in range(count)]


def _gpt2(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    return byte_level(vocabulary, bool(settings.keys.get("add_prefix_space")))


def _neox(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    backend = _gpt2(vocabulary, settings)
    backend.normalizer = normalizers.NFC()
    return backend


def _finish_neox(backend: Tokenizer, settings: Settings) -> None:
    """It keeps no template of a tokenizer.json."""
    if not (settings.keys.get("add_bos_token") or settings.keys.get("add_eos_token")):
        backend.post_processor = None


def _qwen(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    backend, has_prefix = _neox(vocabulary, settings), bool(settings.keys.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=has_prefix, use_regex=False),
        ]
    )
    return backend


def _finish_qwen(backend: Tokenizer, settings: Settings) -> None:
    """Its special tokens lose their flags, such as lstrip."""
    special = (*settings.named().values(), *settings.unnamed())
    backend.add_tokens([AddedToken(str(token), special=True) for token in special])


def _finish_roberta(backend: Tokenizer, settings: Settings) -> None:
    backend.post_processor = processors.RobertaProcessing(
        _needed(backend, settings, "sep_token"),
        _needed(backend, settings, "cls_token"),
        bool(settings.keys.get("trim_offsets", True)),
        bool(settings.keys.get("add_prefix_space")),
    )


def _bert(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    keys, unknown = settings.keys, str(settings.roles["unk_token"])
    if unknown not in vocabulary.tokens:
        raise UserError(
            f"{settings.path}: the vocabulary lacks unk_token, {unknown}. Name its own."
        )
    backend = Tokenizer(models.WordPiece(vocabulary.tokens, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(keys.get("tokenize_chinese_chars", True)),
        strip_accents=keys.get("strip_accents"),
        lowercase=bool(keys.get("do_lower_case", True)),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _finish_bert(backend: Tokenizer, settings: Settings) -> None:
    marks = (_needed(backend, settings, role) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.BertProcessing(*marks)


def _t5(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    if not any("<extra_id_" in str(token) for token in settings.fallback_extra):
        settings.fallback_extra = [*settings.fallback_extra, *sentinels(settings)]
    backend = Tokenizer(models.Unigram(vocabulary.tokens, unk_id=2, byte_fallback=False))
    if vocabulary.character_map:
        backend.normalizer = normalizers.Precompiled(vocabulary.character_map)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    return backend


def _finish_t5(backend: Tokenizer, settings: Settings) -> None:
    text, number = _needed(backend, settings, "eos_token")
    backend.post_processor = closing_template(text, number)


def closing_template(text: str, number: int) -> processors.TemplateProcessing:
    """T5's, which ends every text with this token."""
    return processors.TemplateProcessing(
        single="$A end",
        pair="$A end $B end",
        special_tokens=[{"id": "end", "ids": [number], "tokens": [text]}],
    )


def _llama(vocabulary: Vocabulary, settings: Settings) -> Tokenizer:
    merges = list(vocabulary.merges)
    model = models.BPE(vocabulary.tokens, merges, fuse_unk=True, byte_fallback=True)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if settings.keys.get("add_prefix_space") is not False:
        scheme = "always" if settings.keys.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)
    return backend


def _needed(backend: Tokenizer, settings: Settings, role: str) -> tuple[str, int]:
    if not (token := settings.roles.get(role)):
        raise UserError(f"{settings.path}: {role} is empty, and this tokenizer needs it. Name one.")
    return str(token), cast(int, backend.token_to_id(str(token)))


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END, _BPE_FILES = DEFAULT_END_TOKEN, ("vocab.json", "merges.txt")
GPT2 = TokenizerClass("GPT2", "BPE", _BPE_FILES, _gpt2, _roles(bos=_END, eos=_END, unk=_END))
_NEOX = TokenizerClass(
    "GPTNeoX", "BPE", _BPE_FILES, _neox, {**GPT2.roles, "pad_token": "<|padding|>"}, _finish_neox
)
_QWEN = TokenizerClass(
    "Qwen2", "BPE", _BPE_FILES, _qwen, _roles(eos=_END, unk=_END, pad=_END), _finish_qwen
)
_ROBERTA = TokenizerClass(
    "Roberta",
    "BPE",
    _BPE_FILES,
    _gpt2,
    _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"),
    _finish_roberta,
)
BERT = TokenizerClass(
    "Bert",
    "WordPiece",
    ("vocab.txt",),
    _bert,
    _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    _finish_bert,
    {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
)
T5 = TokenizerClass(
    "T5",
    "Unigram",
    ("spiece.model",),
    _t5,
    _roles(eos="</s>", unk="<unk>", pad="<pad>"),
    _finish_t5,
)
_LLAMA = TokenizerClass(
    "Llama",
    "BPE",
    ("tokenizer.model",),
    _llama,
    _roles(bos="<s>", eos="</s>", unk="<unk>"),
    keys={"padding_side": "left"},
)

# None stands for the plain class, which takes a tokenizer.json as it is.
CLASSES: dict[str, TokenizerClass | None] = {
    **{f"{c.name}Tokenizer": c for c in (GPT2, _NEOX, _QWEN, _ROBERTA, BERT, T5, _LLAMA)},
    **{"BartTokenizer": _ROBERTA, "DistilBertTokenizer": BERT},
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend", "BloomTokenizer")),
}
# By config.json's model_type, where no file names a class.
DEFAULT_CLASSES: dict[str, TokenizerClass | None] = {
    model_type: kind
    for kind, model_types in (
        (GPT2, "gpt2 gpt_neo gptj codegen dbrx opt phi starcoder2"),
        (_NEOX, "gpt_neox falcon_mamba mamba mamba2 mpt olmo olmoe rwkv"),
        (_QWEN, "qwen2_moe qwen3 qwen3_moe qwen3_next"),
        (_ROBERTA, "roberta bart longformer"),
        (BERT, "bert distilbert electra ernie megatron-bert"),
        (T5, "t5 mt5 switch_transformers"),
        (None, "llama bloom falcon"),
    )
    for model_type in model_types.split()
}
# These get their class whatever the files name.
FIXED_CLASSES: dict[str, TokenizerClass | None] = {
    model_type: kind
    for kind, model_types in (
        (_QWEN, "qwen2"),
        (None, "arctic ernie4_5 ernie4_5_moe glm glm4 glm4_moe gpt_bigcode granite granitemoe"),
        (None, "internlm2 internlm3 jamba minicpm3 minimax_m2 ministral mistral mixtral"),
        (None, "modernbert nemotron olmo2 olmo3 persimmon phi3 phimoe stablelm umt5"),
    )
    for model_type in model_types.split()
}
USE_AS_IT_IS = (
    f"To use its tokenizer.json as it is, set tokenizer_class to {PLAIN_CLASS} in a copy's "
    "tokenizer_config.json."
)


def choose_class(settings: Settings, model: Mapping[str, Any]) -> TokenizerClass | None:
    """`model` is the config.json beside the tokenizer, or empty."""
    model_type = str(model.get("model_type") or "")
    model_file = settings.path.parent / "config.json"
    if settings.keys.get("tokenizer_class") == PLAIN_CLASS:  # as our exports say
        return None
    if model_type in FIXED_CLASSES:
        return FIXED_CLASSES[model_type]
    for path, keys in ((settings.path, settings.keys), (model_file, model)):
        if name := keys.get("tokenizer_class"):
            return _named_class(str(name), path)
    if model_type and model_type not in DEFAULT_CLASSES:
        raise UserError(
            f"{model_file}: snakelm does not know the tokenizer class of model_type {model_type}. "
            f"{USE_AS_IT_IS}"
        )
    return DEFAULT_CLASSES.get(model_type)


def _named_class(name: str, path: Path) -> TokenizerClass | None:
    if name.removesuffix("Fast") not in CLASSES:
        raise UserError(
            f"{path}: snakelm does not implement tokenizer_class {name}. {USE_AS_IT_IS}"
        )
    kind, file = CLASSES[name.removesuffix("Fast")], path.with_name("tokenizer.json")
    # Many models with byte-level BPE name Llama's class, and transformers overrules them.
    if kind is _LLAMA and file.is_file() and b'"ByteLevel"' in file.read_bytes():
        return None
    return kind
