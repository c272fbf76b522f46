"""A later run gives a model a longer context, and its export says so."""

import json

import pytest
import torch
import yaml
from infer.tiny_model import CONFIG, GLM, RandomWeights
from tiny import curve, notices, tensors
from tiny_chat import conversations, write_chats
from train.test_weights_alone import HUB, SIZES, TRAIN, Work, publish
from transformers import AutoModelForCausalLM, AutoTokenizer
from working_folder import Folder

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import ModelConfig, dump_run, load_run
from snakelm.core.errors import UserError
from snakelm.steps import convert as convert_step
from snakelm.steps.evaluated import models_of
from snakelm.steps.pretrain import prepare_and_train
from snakelm.train.job import check_resumable, flat_settings

ROTARY = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
SHAPE = {"family": "llama", "experts": 4, "expert_ffn_size": 24} | SIZES
YARN = {"type": "yarn", "factor": 4.0, "original_positions": 16}
LONGER = {"seq_length": 48, "max_positions": 64, "rope_theta": 10000.0, "rope_scaling": YARN}


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A Mixtral with a context of 16."""
    root = tmp_path_factory.mktemp("released")
    ours = RandomWeights(ModelConfig(**SHAPE | ROTARY, seq_length=16))
    convert(ours.save(root / "native"), root / "model", "hf")
    edit(root / "model/tokenizer_config.json", model_max_length=16)
    edit(root / "model/generation_config.json", max_length=16)
    return root / "model"


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Work(tmp_path)


def spelt_out(work, released, **keys):
    work.write(released, model=SHAPE | keys, tokenizer={"file": str(released)})


def assert_says_so(export):
    config = json.loads((export / "config.json").read_text())
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    assert (config["model_type"], config["max_position_embeddings"]) == ("mixtral", 64)
    assert config["rope_theta"] == 10000 and config["rope_scaling"].items() >= yarn.items()
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": 10000}
    assert AutoTokenizer.from_pretrained(export).model_max_length == 64
    assert json.loads((export / "generation_config.json").read_text())["max_length"] == 64


@pytest.mark.slow
@pytest.mark.parametrize("is_spelt_out", [False, True])
def test_the_export_has_our_logits_beyond_the_old_context(work, released, is_spelt_out):
    spelt_out(work, released, **LONGER) if is_spelt_out else work.write(released, model=LONGER)
    work.train()
    assert len(work.train("train.steps=3")) == 3
    assert notices(work.folder.root).count("context from 16 to 64 tokens") == 1
    assert (
        "model.rope_theta from 500.0 to 10000.0 and model.rope_scaling from {type: linear, factor: "
        "2.0} to {type: yarn, factor: 4.0, original_positions: 16}"
    ) in notices(work.folder.root)

    convert_step.run_step(work.load(), work.folder, work.store)
    assert_says_so(work.folder.model)
    ours, trained = RandomWeights(ModelConfig(**SHAPE | LONGER)), tensors(work.folder.root)
    ours.tensors = {name: trained[name] for name in ours.tensors}
    ids = torch.randint(257, (2, 64), generator=torch.Generator().manual_seed(0))
    theirs = AutoModelForCausalLM.from_pretrained(work.folder.model)(ids).logits
    torch.testing.assert_close(theirs, ours.logits(ids)[..., :257], atol=1e-4, rtol=0)

    scored = models_of(work.load("evaluate.starting_weights=true"), work.folder, work.store, print)
    first, last = (model.open().architecture.config for model in scored.values())
    assert (first.shape, first.context_length) == (last.shape, 64)


@pytest.mark.slow
def test_keys_that_are_left_to_the_weights_stay_and_null_removes_one(work, released):
    work.write(released, model={"seq_length": 32})
    assert work.load().model.model_dump(include=set(ROTARY), exclude_defaults=True) == ROTARY
    work.write(released, model={"rope_scaling": None})
    work.train()
    assert "context of 16, this run changes model.rope_scaling" in notices(work.folder.root)
    convert(work.folder.root, work.folder.model, "hf")
    config = json.loads((work.folder.model / "config.json").read_text())
    assert (config["rope_scaling"], config["rope_parameters"]["rope_type"]) == (None, "default")


@pytest.mark.slow
def test_tuning_on_chats_keeps_the_new_limit_when_it_resumes(work, released, tmp_path):
    chats = {"source": write_chats(tmp_path / "chats.jsonl", conversations(20)), "chat": True}
    work.write(released, model={"seq_length": 96}, data=chats | {"split": "80,20"})
    work.train()
    work.train("train.steps=3")
    assert "from 16 to 96 tokens, with the same rotary settings" in notices(work.folder.root)
    assert find_model(work.folder.root).load_tokenizer().max_length == 96


@pytest.mark.parametrize("key", ["rope_theta", "rope_scaling", "seq_length"])
def test_a_default_changes_nothing_about_the_weights(work, released, key):
    """Also in the copy of the run file that the workflow's steps read."""
    spelt_out(
        work, released, **{k: v for k, v in (ROTARY | {"seq_length": 32}).items() if k != key}
    )
    work.file.write_text(dump_run(work.load().replace(train={"lr": 1e-4})))
    with pytest.raises(UserError, match=rf"model\.{key} is .*must also state {key}\."):
        prepare_and_train(load_run(work.file), work.folder, work.store)


def test_a_run_without_data_extends_nothing(work, released):
    work.file.write_text(yaml.safe_dump({"weights": str(released), "model": {"rope_theta": 900}}))
    with pytest.raises(UserError, match=r"is 900.0, not 500.0\. .*Only a run that trains"):
        work.load()


@pytest.mark.parametrize("key", ["seq_length", "max_positions"])
def test_learned_positions_cannot_be_extended(work, tmp_path, key):
    work.write(RandomWeights(CONFIG).save(tmp_path / "gpt2"), model={key: 80})
    with pytest.raises(UserError, match=rf"{key} is 80, not 40\. .*Only a model with rotary"):
        work.load()


@pytest.mark.slow
def test_glm_gets_a_longer_context_in_each_of_its_formats(work, tmp_path):
    convert(RandomWeights(GLM).save(tmp_path / "native"), tmp_path / "glm", "sat")
    work.write(tmp_path / "glm", model={"seq_length": 64})
    work.train()
    assert "from 40 to 64 tokens" in notices(work.folder.root)
    for to in ("native", "sat", "ft"):
        convert(work.folder.root, tmp_path / "exports" / to, to)
        assert find_model(tmp_path / "exports" / to).read_config().context_length == 64


def test_a_key_can_be_neither_added_nor_removed_when_a_run_resumes(work, released):
    spelt_out(work, released, seq_length=16, **ROTARY)
    work.train()
    for override, message in (
        ("rope_scaling=null", "rope_scaling is now unset, but was {"),
        ("expert_ffn_size=null", "expert_ffn_size is now unset, but was 24"),
        ("sliding_window=8", "sliding_window is now 8, but was unset"),
    ):
        with pytest.raises(UserError, match=message):
            check_resumable(work.folder, flat_settings(work.load(f"model.{override}")))


@pytest.mark.slow
@pytest.mark.soak
def test_the_whole_workflow_extends_a_hub_model_and_then_its_export(tmp_path, hub, released):
    folder = Folder(tmp_path / "work", None)
    folder.environment, work = hub.environment(), Work(folder.root)
    publish(hub, released)
    brief = {"inference": {"max_new_tokens": 4}, "evaluate": {"starting_weights": True}}
    data = {"source": str(work.corpus), "split": "80,10,10"}
    work.write(HUB, model=LONGER, data=data, **brief)
    folder.snakemake("results/mine/metrics.json")
    assert_says_so(work.folder.model)

    later = {"weights": "results/mine/model", "data": data, "train": TRAIN}
    later |= {"tokenizer": {"file": str(released)}}
    folder.write(
        "config/runs/later.yaml", later | {"model": SHAPE | LONGER | {"max_positions": 96}}
    )
    folder.snakemake("results/later/model")
    assert folder.read_json("results/later/model/config.json")["max_position_embeddings"] == 96
    assert len(curve(folder.root / "results/later")) == 2
