import json
import shutil

import faults
import pytest
from tiny import (
    assert_equivalent,
    assert_identical,
    curve,
    events,
    newest,
    notices,
    saved_steps,
)

from snakelm.core.errors import UserError


def stop_at(step, tiny, out, **sections):
    with faults.planted(faults.ask_to_stop, [step]):
        assert tiny.train(out, **sections) is None
    assert saved_steps(out)[-1] == step
    assert events(out, "end")[-1]["status"] == "stopped"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(unbroken, out):
    return shutil.copytree(unbroken, out)


@pytest.fixture(scope="module")
def saved_with_zero(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("zero")
    stop_at(8, tiny, out, parallel={"data": 2, "zero": 1})
    return out


@pytest.mark.parametrize(
    "layout", [{}, {"data": 4, "zero": 3}, {"tensor": 2, "pipeline": 2}], ids=str
)
@pytest.mark.slow
def test_it_resumes_on_another_layout(tiny, unbroken, saved_with_zero, out, layout):
    shutil.copytree(saved_with_zero, out)
    tiny.train(out, parallel=layout)
    assert events(out, "start")[-1]["tags"]["resumed_from"] == 8
    assert_equivalent(out, unbroken)


def test_the_loss_scale_resumes(tiny, tmp_path):
    train = {"precision": "fp16", "initial_loss_scale": 2.0**22, "loss_scale_window": 3}
    tiny.train(tmp_path / "unbroken", train=train)
    stop_at(11, tiny, tmp_path / "resumed", train=train)
    tiny.train(tmp_path / "resumed", train=train)
    scales = curve(tmp_path / "resumed", "loss_scale")
    assert scales == curve(tmp_path / "unbroken", "loss_scale")
    assert {b / a for a, b in zip(scales, scales[1:])} == {0.5, 1, 2}  # noqa: B905, RUF007
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_wall_clock_budget_saves_and_stops(tiny, unbroken, out):
    assert tiny.train(out, train={"max_minutes": 1e-9}) is None
    assert saved_steps(out) == [1]
    tiny.train(out)
    assert_identical(out, unbroken)


def test_steps_after_the_checkpoint_appear_once(tiny, unbroken, out):
    with faults.planted(faults.raise_error, [14]), pytest.raises(ValueError, match="planted"):
        tiny.train(out, train={"save_every": 5})
    assert len(curve(out)) == 13
    tiny.train(out)
    assert_identical(out, unbroken)
    assert len(events(out, "lost")) >= 3


def test_more_steps_continue_a_finished_run(tiny, unbroken, finished):
    assert tiny.train(finished, train={"steps": 30}).steps == 30
    assert curve(finished)[:20] == curve(unbroken)
    assert newest(finished).manifest.state.segments == [160, 80]
    assert "now ends at step 30 instead of 20" in notices(finished)


def test_another_layout_does_not_retrain_a_finished_run(tiny, finished):
    before = contents(finished)
    assert tiny.train(finished, parallel={"data": 2, "tensor": 2}).steps == 20
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"layers": 3}}, "model.layers is now 3, but was 2"),
        ({"model": {"heads": 2}}, "model.heads is now 2, but was 4"),
        ({"data": {"split": "70,30"}}, "data.split is now"),
        ({"train": {"seed": 1}}, "train.seed is now 1, but was 1234"),
        ({"train": {"steps": 10}}, "train.steps is 10, but 20 are done"),
    ],
)
def test_a_change_that_spoils_the_checkpoints_is_refused(tiny, finished, change, message):
    before = contents(finished)
    with pytest.raises(UserError, match=message):
        tiny.train(finished, **change)
    assert contents(finished) == before


def test_other_data_is_refused_and_moved_data_is_not(tiny, finished):
    with pytest.raises(UserError, match="data or tokenizer now gives other tokens"):
        tiny.train(finished, data={"prefix": tiny.write_corpus("other", seed=1)})
    moved = tiny.write_corpus("moved", seed=0)
    assert tiny.train(finished, data={"prefix": moved}, train={"steps": 21}).steps == 21


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def replacing(old, new):
    def damage(path):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return damage


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model-00000.safetensors", truncate, "bytes instead of"),
        ("optimizer-00000.safetensors", flip_a_bit, "does not match its checksum"),
        ("model-00000.safetensors", lambda path: path.unlink(), "is missing"),
        ("manifest.json", truncate, "cannot be read"),
        ("manifest.json", replacing('samples": 160', 'samples": 170'), "manifest.json is damaged"),
        ("manifest.json", replacing('"version": 2', '"version": 3'), "manifest.json is damaged"),
    ],
)
def test_damage_falls_back_to_the_checkpoint_before(tiny, unbroken, out, file, damage, message):
    tiny.train(out, train={"save_every": 15})
    damage(out / "checkpoints/step-0000020" / file)
    tiny.train(out)
    assert message in notices(out)
    assert events(out, "start")[-1]["tags"]["resumed_from"] == 15
    assert (out / "checkpoints/step-0000020.damaged").is_dir()
    assert_identical(out, unbroken)


@pytest.mark.slow
def test_a_shard_that_another_rank_checks_is_named(tiny, out):
    settings = {"parallel": {"tensor": 2}, "train": {"steps": 4, "save_every": 2}}
    tiny.train(out, **settings)
    truncate(out / "checkpoints/step-0000004/model-00001.safetensors")
    tiny.train(out, **settings)
    assert "model-00001.safetensors has" in notices(out)


def test_it_never_starts_again_silently(tiny, finished):
    truncate(finished / "checkpoints/step-0000020/model-00000.safetensors")
    before = contents(finished)
    with pytest.raises(UserError, match="no checkpoint is sound"):
        tiny.train(finished)
    assert contents(finished) == before


def test_a_newer_format_is_not_taken_for_damage(tiny, finished):
    manifest = finished / "checkpoints/step-0000020/manifest.json"
    newer = {"version": 3, "checksum": "by its own rules"}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | newer))
    with pytest.raises(UserError, match="newer snakelm"):
        tiny.train(finished)


def test_pruning_a_linked_checkpoint_leaves_its_target(tiny, finished, tmp_path):
    (tmp_path / "branch/checkpoints").mkdir(parents=True)
    (tmp_path / "branch/checkpoints/step-0000020").symlink_to(newest(finished).folder)
    before = contents(finished)
    tiny.train(tmp_path / "branch", train={"steps": 22, "keep_checkpoints": 1})
    assert saved_steps(tmp_path / "branch") == [22]
    assert contents(finished) == before
