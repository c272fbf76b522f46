"""A run file whose `model` and `tokenizer` follow from its `weights`."""

import json
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
import yaml
from infer.tiny_model import CONFIG, GLM, RandomWeights, byte_tokenizer, t5_config
from safetensors.torch import load_file
from tiny import curve
from working_folder import Folder

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import ModelConfig, RunFolder, load_run
from snakelm.core.errors import MissingInput, UserError
from snakelm.data.store import DataStore
from snakelm.steps import convert as convert_step
from snakelm.steps.pretrain import prepare_and_train
from snakelm.steps.run_file import load_whole_run
from snakelm.steps.settings import changed_settings
from snakelm.workflow.runs import Runs

SIZES = {"layers": 2, "hidden_size": 32, "heads": 4, "kv_heads": 2, "vocab_size": 257}
LLAMA = ModelConfig(family="llama", seq_length=131072, **SIZES)
HUB, TEMPLATE = "hf://owner/model", "{{ messages[0].content }}"
TRAIN = {"steps": 2, "global_batch_size": 2, "eval_batches": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A Mistral in bf16 without a window, with a chat template and two end tokens."""
    root = tmp_path_factory.mktemp("released")
    convert(RandomWeights(LLAMA).save(root / "native"), root / "model", "hf", dtype="bf16")
    for name, keys in (
        ("config.json", {"model_type": "mistral", "sliding_window": None}),
        ("generation_config.json", {"eos_token_id": [7, 256]}),
    ):
        file = root / "model" / name
        file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    (root / "model/chat_template.jinja").write_text(TEMPLATE)
    return root / "model"


class Work:
    def __init__(self, root):
        self.file, self.store = root / "config/runs/mine.yaml", DataStore(root / "data")
        self.folder, self.corpus = RunFolder(root / "results/mine"), root / "corpus.jsonl"
        self.file.parent.mkdir(parents=True, exist_ok=True)
        texts = (f"Boat {number} waits by the old mill, in the rain." for number in range(100))
        self.corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def write(self, weights, **sections):
        data = {"source": str(self.corpus), "split": "90,10"}
        values = {"weights": str(weights), "data": data, "train": TRAIN} | sections
        self.file.write_text(yaml.safe_dump(values))

    def load(self, *overrides):
        return load_whole_run(self.file, overrides, self.store, self.folder)

    def train(self, *overrides):
        prepare_and_train(self.load(*overrides), self.folder, self.store)
        return curve(self.folder.root)


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Work(tmp_path)


def publish(hub, folder):
    hub.publish(HUB.removeprefix("hf://"), {f.name: f.read_bytes() for f in folder.iterdir()})


def packed(folder, archive):
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, "model")
    return archive


def test_a_tuned_hub_model_keeps_what_it_came_with_and_needs_the_hub_no_more(work, hub, released):
    publish(hub, released)
    work.write(HUB)
    run = work.load()
    assert (run.model.seq_length, run.model.context_length, run.tokenizer) == (1024, 131072, HUB)
    assert hub.downloads() == ["config.json"]
    work.write(HUB, model={"seq_length": 16})
    work.train()

    shutil.rmtree(hub.cache)
    shutil.rmtree(work.store.root / "weights")
    hub.requests.clear()
    assert len(work.train("train.steps=3")) == 3
    assert Runs(work.store).described("mine") == work.load()
    convert_step.run_step(work.load(), work.folder, work.store)
    assert not hub.requests

    config = json.loads((work.folder.model / "config.json").read_text())
    kept = [config[key] for key in ("model_type", "max_position_embeddings", "dtype")]
    assert kept == ["mistral", 131072, "bfloat16"]
    export = find_model(work.folder.model)
    assert export.load_tokenizer().chat_template == TEMPLATE
    assert export.load_generation().end_ids(257) == [7, 256]
    convert(work.folder.root, work.folder.root.with_name("copy"), "hf")
    convert_step.run_step(work.load("export_dtype=fp32"), work.folder, work.store)
    for name, dtype in (("copy", torch.bfloat16), ("mine/model", torch.float32)):
        tensors = load_file(f"results/{name}/model.safetensors")
        assert {tensor.dtype for tensor in tensors.values()} == {dtype}
    # Without a record, as of a release whose export had no settings.
    assert not changed_settings(work.folder, "convert", work.load())
    assert changed_settings(work.folder, "convert", work.load("export_dtype=fp32"))
    work.write(HUB, model={"seq_length": 16}, train=TRAIN | {"steps": 3})
    Runs(work.store).check_exportable("mine")
    shutil.rmtree(max(work.folder.checkpoints.iterdir()))
    with pytest.raises(UserError, match="cannot be exported again"):
        Runs(work.store).check_exportable("mine")


@pytest.mark.parametrize(
    ("config", "to", "is_packed"),
    [(CONFIG, "megatron", False), (GLM, "sat", False), (t5_config(), "hf", True)],
    ids=["gpt2", "glm", "t5"],
)
def test_every_family_trains_as_if_described_and_outlives_its_weights(
    work, tmp_path, config, to, is_packed
):
    weights = stored = tmp_path / "stored"
    convert(RandomWeights(config).save(tmp_path / "native"), stored, to)
    if is_packed:
        weights = packed(stored, tmp_path / "stored.tar.gz")
    work.write(weights)
    work.load()
    assert not work.store.ready_weights(str(weights)).exists()
    losses = work.train()

    byte_tokenizer().save(tmp_path / "bytes")
    described = Work(tmp_path / "described")
    tokenizer = {"file": str(tmp_path / "bytes")}
    described.write(weights, model=config.model_dump(), tokenizer=tokenizer)
    assert described.train() == losses
    shutil.rmtree(stored)
    weights.unlink(missing_ok=True)
    assert Runs(work.store)["mine"].model == load_run(work.folder.config).model
    assert work.train("train.steps=3")[:2] == losses


@pytest.mark.parametrize(
    ("config", "to"), [(GLM, "sat"), (GLM, "ft"), (CONFIG, "megatron"), (LLAMA, "torch_dist")]
)
def test_an_archive_without_a_config_is_refused_at_its_first_weights(work, tmp_path, config, to):
    convert(RandomWeights(config).save(tmp_path / "native"), tmp_path / "stored", to)
    (tmp_path / "stored/zz_last").write_bytes(random.Random(0).randbytes(4 << 20))
    archive = packed(tmp_path / "stored", tmp_path / "stored.tar.gz")
    archive.write_bytes(archive.read_bytes()[:-100])  # which reading it all would report
    work.write(archive)
    with pytest.raises(UserError, match=r"mine\.yaml.*model\.family, layers, hidden_size and"):
        work.load()
    assert not work.store.weights(str(archive)).exists()


def test_a_recipe_whose_weights_are_missing_holds_up_no_other(tmp_path):
    folder = Folder(tmp_path / "work", None)
    folder.write("config/runs/mine.yaml", {"weights": "nowhere"})
    folder.write("config/config.yaml", {"runs": None, "recipes": ["mine", "demo"]})
    assert "mine is left out" in folder.snakemake("--dry-run", "all")


def test_own_keys_come_first_and_a_described_model_means_what_it_did(work, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    work.write(tmp_path)
    assert work.load().model.dropout_at("attention") == 0.1
    run = work.load("model.dropout=0.0", "model.seq_length=64", "tokenizer=gpt2")
    model = run.model
    assert (model.dropout_at("attention"), model.seq_length, model.context_length) == (0, 64, 1024)
    assert (model.layers, run.tokenizer) == (12, "gpt2")
    with pytest.raises(UserError, match=r"has no tokenizer\. Set `tokenizer`"):
        work.train()
    work.write(HUB, model={"layers": 12, "hidden_size": 768, "heads": 12})
    assert work.load() == load_run(work.file)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=3", "model.layers is 3, not 2"),
        ("model.max_positions=2000", "model.max_positions is 2000, not 131072"),
        ("model.family=gpt2", "is of family llama"),
        ("model.seq_lenght=8", "Did you mean seq_length"),
        ("model.heads=many", "model.heads"),
        ("parallel.tensor=3", r"model.heads \(4\) is not divisible"),
        ("weights=nowhere", "weights: no file matches nowhere"),
        ("tokenizer.weights=hf://a/b", "write tokenizer: hf://OWNER/REPO"),
    ],
)
def test_mistakes_are_named_before_anything_is_done(work, released, override, message):
    work.write(released)
    with pytest.raises(UserError, match=rf"mine\.yaml.*{message}"):
        work.load(override)
    assert not work.store.root.exists()


def test_without_a_network_a_config_placed_by_hand_will_do(work, hub, released):
    hub.fault = lambda request: "drop"
    work.write(HUB)
    with pytest.raises(MissingInput, match="put all of the model's files in") as refusal:
        work.load()
    shutil.copytree(released, str(refusal.value).rpartition(" ")[2])
    assert work.load().model.kv_heads == 2


def test_plan_and_mfu_need_only_the_config_and_no_torch(work, hub, released):
    hub.publish("owner/model", {"config.json": (released / "config.json").read_bytes()})
    work.write(HUB, train={})
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from snakelm.cli import app
        for more in (["plan"], ["mfu", "--samples-per-second", "9"]):
            app([*more, "mine", "--device", "Z100"], standalone_mode=False)
    """
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=hub.environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "MFU" in done.stdout, done.stderr
    assert hub.downloads() == ["config.json"]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("source", ["hub", "archive"])
def test_the_whole_workflow(tmp_path, hub, released, source):
    """Without `data` too, where the run only converts and generates."""
    folder, target = Folder(tmp_path / "work", None), "results/mine/metrics.json"
    folder.environment, work = hub.environment(), Work(folder.root)
    publish(hub, released)
    weights = HUB if source == "hub" else packed(released, tmp_path / "model.tar.gz")
    work.write(weights, model={"seq_length": 16}, inference={"max_new_tokens": 4})
    folder.write("config/runs/plain.yaml", {"weights": str(weights)})
    targets = [target, "results/plain/model"]
    folder.snakemake(*targets)
    assert folder.read_json("results/mine/model/config.json")["dtype"] == "bfloat16"

    shutil.rmtree(folder.root / "data/weights")
    (tmp_path / "model.tar.gz").unlink(missing_ok=True)
    shutil.rmtree(hub.cache, ignore_errors=True)
    hub.requests.clear()
    assert "Nothing to be done" in folder.snakemake(*targets)
    assert "mine: complete" in folder.snakelm("status")
    folder.edit("config/runs/mine.yaml", "steps: 2", "steps: 3")
    folder.snakemake("results/mine/model")
    assert len(curve(work.folder.root)) == 3
    folder.edit("config/runs/mine.yaml", "weights:", "export_dtype: fp32\nweights:")
    folder.snakemake("--dry-run", "results/mine/model")
    assert folder.rules() == ["convert"]
    assert "FAILED" not in folder.snakelm("verify", "config/runs/mine.yaml")
    assert not hub.requests
