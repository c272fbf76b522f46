from report.rehearsed_run import COMMAND, rehearse
from tracking.stored import forwarder


def test_a_rehearsal_its_twin_and_the_real_run_are_three_runs(stored, tmp_path):
    real, twin = rehearse(tmp_path)
    real.prepare_data()
    for _ in range(2):
        forwarder(real, twin).sync()

    assert not stored.runs("big")
    rehearsal = stored.run("big (rehearsal)")
    assert (rehearsal.info.status, rehearsal.data.tags["mode"]) == ("FINISHED", "rehearsal")
    assert rehearsal.data.tags["real_command"] == COMMAND
    assert {name.partition(".")[0] for name in rehearsal.data.metrics} == {"predicted", "twin"}
    assert stored.values("big (rehearsal)", "twin.final_loss") == [5.25]
    assert "report.html" in {a.path for a in stored.client.list_artifacts(rehearsal.info.run_id)}
    assert stored.run("big/rehearsal").data.tags["twin_of"] == "big"

    real.train(measured=True)
    real.finish()
    forwarder(real, twin).sync()

    data = stored.run("big").data
    assert (data.tags["mode"], data.tags["prediction_made"]) == ("measured", "afterwards")
    assert len(stored.values("big", "mfu")) == len(stored.values("big", "predicted.mfu")) == 1
    assert not [name for name in (*data.metrics, *data.tags) if name.startswith("twin")]
    assert stored.run("big (rehearsal)").data.metrics == rehearsal.data.metrics
