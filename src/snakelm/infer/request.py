"""Everything that a generation needs, read and checked before any rank starts. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import InferenceConfig, ModelConfig
from snakelm.data.tokenizer import open_tokenizer
from snakelm.errors import UserError
from snakelm.infer.glm_config import GlmConfig
from snakelm.infer.prompts import Prompt, check_ids, check_prompts, gather_prompts
from snakelm.infer.rules import Rules
from snakelm.models import architecture_of
from snakelm.models.prompting import Prompting


@dataclass(frozen=True)
class Request:
    found: FoundModel
    settings: InferenceConfig  # with a glm_config.ini's values filled in
    prompts: list[Prompt]
    rules: Rules
    warnings: list[str]


def make_request(
    model: str | Path | None,
    settings: InferenceConfig,
    start_ids: Sequence[Sequence[int]] | None = None,
    tokenizer: Path | None = None,
    heads: int | None = None,
) -> Request:
    ini = GlmConfig(Path(settings.glm_config)) if settings.glm_config else None
    if (model := model or (ini.model_folder if ini else None)) is None:
        raise UserError("name a model, or a glm_config.ini that has a model_dir")
    found = find_model(model, assumed={"heads": heads or (ini.heads if ini else None)})
    config = found.read_config()
    if heads not in (None, config.heads):
        raise UserError(f"{found.folder} records {config.heads} heads. Leave --heads {heads} out.")
    prompting = prompting_of(found, config, tokenizer)
    warnings: list[str] = []
    if ini:
        settings = ini.fill_in(settings, prompting)
        warnings += ini.warnings(config, prompting)
    _check_layout(config, settings)
    if settings.end_id is not None:
        check_ids([settings.end_id], prompting.vocab_size, "end_id")
        prompting.end_ids.add(settings.end_id)
    prompts = gather_prompts(settings, prompting, start_ids)
    warnings += check_prompts(prompts, architecture_of(config), settings.max_new_tokens)
    return Request(found, settings, prompts, Rules.of(settings, prompting), warnings)


def prompting_of(found: FoundModel, config: ModelConfig, tokenizer: Path | None) -> Prompting:
    """With the tokenizer at that path, or else with the model's own, if it has one."""
    architecture = architecture_of(config)
    if tokenizer is None:
        return architecture.prompting(found.load_tokenizer())
    named = open_tokenizer(tokenizer)
    found.check_tokenizer(named, tokenizer)
    return architecture.prompting(named)


def _check_layout(config: ModelConfig, settings: InferenceConfig) -> None:
    if problem := config.tensor_parallel_problem(settings.tensor, "--tp"):
        raise UserError(problem)
    if settings.pipeline > config.depth:
        raise UserError(
            f"the model's {config.depth} layers cannot fill {settings.pipeline} pipeline stages. "
            "Lower --pp."
        )
