"""SAT's and FasterTransformer's files: read, written and refused."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch
from checkpoint.foreign import assert_refused, assert_same, fastertransformer_files, weights_in
from infer.tiny_model import RandomWeights
from sat_files import native_weights, random_glm, write_sat

from snakelm.checkpoint.containers.archive import TorchArchive
from snakelm.checkpoint.containers.pickled import PickledFile
from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.parts import Array, Part, Place
from snakelm.checkpoint.reading import mapped
from snakelm.config import ModelConfig
from snakelm.core.errors import UserError

HEADS = {"heads": 8}


@pytest.fixture
def sat(tmp_path):
    write_sat(tmp_path / "sat", tp=4)
    return tmp_path / "sat"


@pytest.fixture
def ft(tmp_path):
    folder = tmp_path / "ft" / "2-gpu"
    folder.mkdir(parents=True)
    for name, content in fastertransformer_files(random_glm(), 8, 2).items():
        (folder / name).write_bytes(content)
    return folder.parent


def shard(root, rank):
    return root / "49300" / f"mp_rank_{rank:02d}_model_states.pt"


def edit_shard(root, rank, edit):
    saved = torch.load(shard(root, rank))
    edit(saved["module"])
    torch.save(saved, shard(root, rank))


@pytest.mark.parametrize("kind", ["sat", "ft"])
def test_any_part_of_foreign_files_is_read(request, kind):
    """Five ranks cut through heads, and between a value and its gate."""
    stored = find_model(request.getfixturevalue(kind), HEADS).open()
    expected = native_weights(random_glm())
    for (name, weight), ranks in itertools.product(stored.architecture.weights.items(), (1, 5)):
        for box in (weight.box(ranks, rank) for rank in range(ranks)):
            index = tuple(slice(axis.start, axis.stop) for axis in box)
            assert torch.equal(stored.read(name, box), expected[name][index]), (name, box)


def test_a_rank_needs_only_its_own_shard(sat):
    stored = find_model(sat, HEADS).open()
    for other in (0, 1, 3):
        shard(sat, other).unlink()
    name = "blocks.1.mlp.up.weight"
    values = stored.read(name, stored.architecture.weights[name].box(4, 2))
    assert torch.equal(values, native_weights(random_glm())[name].chunk(4)[2])


@pytest.mark.parametrize("tp", [1, 8])
def test_torch_loads_our_sat_files_as_sats_own(sat, tmp_path, tp):
    convert(sat, tmp_path / "ours", "sat", tp=tp, assumed=HEADS)
    write_sat(tmp_path / "theirs", tp=tp)
    folder = tmp_path / "ours" / (tmp_path / "ours" / "latest").read_text()
    for rank in range(tp):
        path = folder / shard(sat, rank).name
        expected = torch.load(shard(tmp_path / "theirs", rank))["module"]
        expected = {key: value for key, value in expected.items() if "inv_freq" not in key}
        for mmap in (False, True):
            assert_same(torch.load(path, weights_only=True, mmap=mmap)["module"], expected)
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None


def test_an_archive_may_pass_4_gib(tmp_path):
    """The file is sparse: only the frame and the last array are written."""
    sizes = {"first": 3 << 30, "second": 5 << 30, "last": 3}
    arrays = {key: Array(key, "int8", (size,)) for key, size in sizes.items()}
    parts = [Part(Place(key, (range(sizes[key]),)), array) for key, array in arrays.items()]
    archive = TorchArchive(tmp_path / "large.pt", parts, arrays)
    with archive.path.open("w+b") as file:
        archive.write_frame(file, dict.fromkeys(arrays, zlib.crc32(b"abc")))
        file.seek(archive.parts[-1].values.offset)
        file.write(b"abc")
    assert torch._C.PyTorchFileReader(str(archive.path)).get_record("data/2") == b"abc"
    ours = PickledFile(archive.path)
    assert mapped(ours.arrays(ours.content)["last"]).tolist() == list(b"abc")


def test_our_ft_files_are_fastertransformers_own(sat, tmp_path):
    convert(sat, tmp_path / "ours", "ft", tp=2, assumed=HEADS)
    written = {path.name: path.read_bytes() for path in (tmp_path / "ours/2-gpu").glob("*.bin")}
    assert written == fastertransformer_files(random_glm(), 8, 2)


def test_round_trips_need_no_flags(tmp_path):
    """Each format follows each, with a vocabulary that no layout divides."""
    sizes = {"hidden_size": 16, "heads": 4, "ffn_size": 24, "vocab_size": 131, "seq_length": 40}
    ours = RandomWeights(ModelConfig(family="glm", layers=2, norm_epsilon=0.01, **sizes))
    ours.tensors = {name: values.half() for name, values in ours.tensors.items()}
    source = ours.save(tmp_path / "start")
    route = ["sat 4 1", "sat 2 1", "ft 4 2", "ft 1 1", "native 4 2", "native 1 1", "ft 2 1"]
    for to, tp, pp in map(str.split, [*route, "sat 1 1", "native 2 1"]):
        convert(source, source := tmp_path / f"{to}{tp}", to, tp=int(tp), pp=int(pp))
        assert_same(weights_in(source), ours.tensors)
        assert find_model(source).read_config() == ours.architecture.config
        assert find_model(source).load_tokenizer().vocab_size == 257


def test_the_rows_after_icetks_ids_survive(tmp_path):
    tensors = write_sat(tmp_path / "a", layers=1, hidden=4, ffn=4, vocab=150528, tp=2)
    convert(tmp_path / "a", tmp_path / "b", "ft", assumed={"heads": 2})
    assert_same(weights_in(tmp_path / "b"), native_weights(tensors))


def test_ft_is_exact_unless_told_to_round(tmp_path, capsys):
    config = ModelConfig(family="glm", layers=1, hidden_size=8, heads=2, vocab_size=263)
    ours = RandomWeights(config)
    native = ours.save(tmp_path / "native")
    convert(native, tmp_path / "half", "ft", dtype="fp16")
    assert_same(weights_in(tmp_path / "half"), {k: v.half() for k, v in ours.tensors.items()})
    convert(native, tmp_path / "full", "ft")
    assert "add --dtype fp16" in capsys.readouterr().err
    assert_same(weights_in(tmp_path / "full"), ours.tensors)

    assert_refused(native, "only fp16 or fp32", "ft", dtype="bf16")
    ours.tensors["final_norm.bias"][3] = -1e6
    large = ours.save(tmp_path / "large")
    assert_refused(large, "final_norm.bias .* too large for float16", "ft", dtype="fp16")


def test_a_model_is_found_above_and_below_its_folder(sat, ft, tmp_path):
    with pytest.raises(UserError, match="several models, such as ft/2-gpu, sat/49300"):
        find_model(tmp_path)
    assert find_model(ft).folder == find_model(ft / "2-gpu").folder == ft / "2-gpu"
    shutil.rmtree(ft)
    assert {find_model(path).folder for path in (tmp_path, sat, sat / "49300")} == {sat / "49300"}


def test_assumptions_fill_only_gaps(sat, ft):
    assumed = {"family": "gpt2", "layers": 7, "heads": 4, "seq_length": 64, "vocab_size": None}
    sizes = {"layers": 2, "hidden_size": 64, "ffn_size": 96, "vocab_size": 256, "seq_length": 64}
    found = pickle.loads(pickle.dumps(find_model(sat, assumed)))
    assert found.read_config() == ModelConfig(family="glm", heads=4, **sizes)
    (ft / "2-gpu/config.ini").write_text("[gpt]\nnum_attention_heads = 8\n")
    assert find_model(ft, assumed).read_config() == ModelConfig(family="glm", heads=8, **sizes)


def test_the_real_width_needs_no_heads(tmp_path):
    shapes = {
        "word_embeddings": (18816, 12288),
        "layers.0.attention.query_key_value": (4608, 12288),
        "layers.0.mlp.dense_h_to_4h": (8192, 12288),
        "layers.69.mlp.dense_h_to_4h": (8192, 12288),
    }
    module = {f"transformer.{k}.weight": torch.ones(1).expand(v) for k, v in shapes.items()}
    torch.save({"module": module}, tmp_path / "mp_rank_00_model_states.pt")
    sizes = {"hidden_size": 12288, "ffn_size": 32768, "vocab_size": 150528, "seq_length": 2048}
    expected = ModelConfig(family="glm", layers=70, heads=96, **sizes)
    assert find_model(tmp_path).read_config() == expected


def test_reading_the_sizes_imports_no_torch(sat):
    code = (
        "import sys; from snakelm.checkpoint.detect import find_model\n"
        "assert find_model(sys.argv[1], {'heads': 8}).read_config().layers == 2\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, sat], check=True)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    wanted = torch.load(path)["module"]["transformer.word_embeddings.weight"]
    content[content.index(wanted.numpy().tobytes())] ^= 1
    path.write_bytes(content)


BIAS = "transformer.final_layernorm.bias"
SAT_DAMAGE = {
    "mp_rank_00_model_states.pt is missing": lambda root: shard(root, 0).unlink(),
    "mp_rank_03_model_states.pt is missing": lambda root: shard(root, 3).unlink(),
    "mp_rank_02_model_states.pt is damaged or cut": lambda root: os.truncate(shard(root, 2), 9000),
    "mp_rank_01_model_states.pt is damaged or cut": lambda root: os.truncate(shard(root, 1), 0),
    "mp_rank_04.* belongs to another": lambda root: shutil.copy(shard(root, 0), shard(root, 4)),
    "embeddings.weight does not match its checksum": lambda root: flip_a_byte(shard(root, 3)),
    "latest names .*50000, which is missing": lambda root: (root / "latest").write_text("50000"),
    "should hold an iteration": lambda root: (root / "latest").write_text("../elsewhere"),
    f"mp_rank_01.* lacks {BIAS}": lambda root: edit_shard(root, 1, lambda m: m.pop(BIAS)),
    "should be a copy": lambda root: edit_shard(root, 2, lambda m: m[BIAS].neg_()),
    "no place for extra": lambda root: edit_shard(root, 0, lambda m: m.update(extra=m[BIAS])),
    "is int64, not floating": lambda r: edit_shard(
        r, 0, lambda m: m.update({BIAS: m[BIAS].long()})
    ),
}


@pytest.mark.parametrize("message", SAT_DAMAGE)
def test_damaged_sat_files_are_named(sat, message):
    SAT_DAMAGE[message](sat)
    assert_refused(sat, message, assumed=HEADS)


def test_copies_that_drifted_need_the_users_word(sat, tmp_path):
    edit_shard(sat, 2, lambda module: module[BIAS].mul_(1.002))
    assert_refused(sat, "differ slightly between ranks.* --first-copy", assumed=HEADS)
    convert(sat, tmp_path / "first", "native", assumed=HEADS, first_copy=True)
    assert_same(weights_in(tmp_path / "first"), native_weights(random_glm()))


def test_each_rank_checks_its_own_shard(sat):
    flip_a_byte(shard(sat, 2))
    stored = find_model(sat, HEADS).open()
    for rank in (0, 1, 3):
        stored.check_weights(rank, 4)
    with pytest.raises(UserError, match="mp_rank_02"):
        stored.check_weights(2, 4)


def test_damaged_ft_files_are_named(ft):
    os.truncate(ft / "2-gpu/model.layers.0.input_layernorm.weight.0.bin", 100)
    assert_refused(ft, "input_layernorm.weight.0.bin has 100 bytes instead of 128", assumed=HEADS)
    (ft / "2-gpu/model.layers.0.input_layernorm.weight.0.bin").unlink()
    assert_refused(ft, "input_layernorm.weight.0.bin is missing", assumed=HEADS)


def test_a_pickle_that_names_other_code_is_not_run(sat, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_shard(sat, 3, lambda module: module.update(hook=MakesAFolder()))
    assert_refused(sat, "mp_rank_03.* names posix.mkdir", assumed=HEADS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("native", {"assumed": {}}, "Give --heads"),
        ("native", {"assumed": {"heads": 2}}, "split among 4 ranks, so it cannot have 2 heads"),
        ("sat", {"tp": 3}, r"heads \(8\) is not divisible by --tp \(3\)"),
        ("native", {"pp": 3}, "--pp from 1 to the 2 layers"),
        ("sat", {"pp": 2}, "no form for --pp.*native or ft"),
        ("ft", {"quantize": "int8"}, "no form for --quantize.*native or sat"),
        ("sat", {"quantize": "int2"}, "int8 or int4"),
        ("hf", {}, "cannot hold a glm model. Use --to native, sat or ft"),
        ("megatron", {}, "Megatron's format cannot hold a glm model"),
    ],
)
def test_what_cannot_be_written_is_refused(sat, to, options, message):
    assert_refused(sat, message, to, **{"assumed": HEADS, **options})


def test_experts_are_refused_by_name(sat, ft):
    second = {"transformer.layers.0.mlp.dense_h_to_4h_1.weight": torch.ones(2, 2)}
    edit_shard(sat, 0, lambda module: module.update(second))
    (ft / "2-gpu/model.layers.0.mlp.moe.gate.wg.weight.bin").write_bytes(bytes(8))
    for source in (sat, ft):
        assert_refused(source, "holds a mixture of experts", assumed=HEADS)
