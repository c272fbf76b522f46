"""Which of a run's weights and tokens the evaluate step scores. Imports no torch until asked."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.checkpoint.identity import identify_weights
from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.checkpoint.trained import Trained
from snakelm.config import ModelConfig, RunConfig, RunFolder
from snakelm.config.evaluate import TEST_SHARE
from snakelm.config.generation import Generation
from snakelm.config.model import Role
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.data.tokens.indexed import TokenFile, has_token_files, joint_fingerprint
from snakelm.evaluate.texts import TokenText, held_out_for_test
from snakelm.models import architecture_of
from snakelm.tokenizers.tokenizer import AnyTokenizer
from snakelm.train.begun import store_of
from snakelm.train.job import flat_settings, split_minimum
from snakelm.train.used_config import ranges_of

if TYPE_CHECKING:
    from snakelm.models.weights import StoredModel

Note = Callable[[str], None]  # is told what is left out, and why


def models_of(
    run: RunConfig, folder: RunFolder, store: DataStore, note: Note
) -> dict[int | None, FoundModel]:
    """By the step of training, the run's result last."""
    if not run.trains:
        return {None: find_model(folder.model)}
    trained, models = Trained.read(folder.trained), {}
    last = folder.checkpoints / trained.checkpoint
    result = find_model(last if last.exists() else folder.model)
    if run.evaluate.starting_weights:
        try:
            models[0] = _starting_model(run, folder, store, result)
        except UserError as error:
            note(f"The starting weights are not scored: {error}")
    if run.evaluate.checkpoints:
        kept = list_checkpoints(folder.checkpoints).items()
        if not (earlier := {n: find_model(path) for n, path in kept if n < trained.steps}):
            note("No earlier checkpoint was kept. See train.save_every and train.keep_checkpoints.")
        models |= earlier
    return dict([*models.items(), (trained.steps, result)])


class _Starting(FoundModel):
    """The weights of step 0, with the tokenizer, end tokens and context that the run gave them."""

    def __init__(
        self, result: FoundModel, config: ModelConfig, stored: FoundModel | None, seed: int
    ) -> None:
        super().__init__(stored.folder if stored else Path("the initial weights"))
        self._result, self._config, self._stored, self._seed = result, config, stored, seed

    def read_config(self) -> ModelConfig:
        return self._config

    def load_tokenizer(self) -> AnyTokenizer | None:
        return self._result.load_tokenizer()

    def load_generation(self) -> Generation | None:
        return self._result.load_generation()

    def open(self) -> "StoredModel":
        from snakelm.models.weights import InitialWeights

        config = self._config
        if not self._stored:
            return InitialWeights(architecture_of(config), self._seed)
        stored = self._stored.open()
        keys = {key: getattr(config, key) for key in config.keys_of(Role.POSITIONS)}
        keys["max_positions"] = config.context_length
        stored.architecture = architecture_of(stored.architecture.config.model_copy(update=keys))
        return stored


def _starting_model(
    run: RunConfig, folder: RunFolder, store: DataStore, result: FoundModel
) -> FoundModel:
    config = result.read_config()
    if run.weights is None:
        first = next((each.settings for each in ranges_of(folder)), {})
        spread = first.get("model.init_std", run.model.init_std)  # it may have been edited since
        config = config.model_copy(update={"init_std": spread})
        return _Starting(result, config, None, run.train.seed)
    stored = find_model(store.weights(run.weights), config.model_dump())
    recorded, now = Trained.read(folder.trained).provenance, identify_weights(stored)
    if any(recorded.get(key, value) != value for key, value in now.items()):
        raise UserError(f"{run.weights} is no longer what the run began with.")
    return _Starting(result, config, stored, run.train.seed)


def held_out_texts(
    run: RunConfig, folder: RunFolder, store: DataStore, config: ModelConfig, note: Note
) -> dict[str, TokenText | None]:
    """The test share of each data set, as training divided it. `config` is the trained model's."""
    provenance, ranges = Trained.read(folder.trained).provenance, ranges_of(folder)
    split = flat_settings(run)["data.split"]
    if ranges and ranges[-1].settings.get("data.split", split) != split:
        note("The test share is not scored: data.split is not what the run was trained with.")
        return {}
    recorded = str(provenance.get("token_files", ""))
    places = [store_of(run, folder, store).token_prefixes(run), [*map(Path, recorded.split(", "))]]
    found = (prefixes for prefixes in places if _has(prefixes, provenance.get("data_fingerprint")))
    if (prefixes := next(found, None)) is None:
        note(f"The test share is not scored: the run's token files are gone ({recorded}).")
        return {}
    architecture = architecture_of(config.model_copy(update=run.model.lengths))
    length = split_minimum(run.corpus, architecture, int(provenance.get("data_version", 1)))
    texts = {}
    for number, (data, prefix) in enumerate(zip(run.corpus.parts, prefixes, strict=True), 1):
        text = held_out_for_test(prefix, data, length)
        name = f"{TEST_SHARE} {number}" if prefixes[1:] else TEST_SHARE
        texts[name] = text and replace(text, max_tokens=run.evaluate.test_tokens)
    return texts


def _has(prefixes: list[Path], fingerprint: str | None) -> bool:
    if not has_token_files(*prefixes):
        return False
    return joint_fingerprint([TokenFile(prefix) for prefix in prefixes]) == fingerprint
