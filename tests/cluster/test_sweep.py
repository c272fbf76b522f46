"""A sweep's jobs on a real Slurm."""

import pytest
from tiny import events

pytestmark = pytest.mark.cluster


def test_each_point_is_a_job_with_its_own_nodes(lab, folder, tiny):
    def sweep(*layouts, status=0):
        run = tiny.run().model_dump() | {"sweep": {"layouts": list(layouts), "steps": 4}}
        folder.write("config/runs/mine.yaml", run)
        return folder.snakemake("--profile", "slurm-dcu", "results/mine/sweep.json", status=status)

    assert "Slurm cannot run sweep point 3x1-b2 of mine" in sweep("1x1", "3x1", status=1)
    assert not lab.jobs(folder)

    sweep("1x1", "2x1")
    asked = {job["Comment"]: (job["NumNodes"], job["OverSubscribe"]) for job in lab.jobs(folder)}
    assert asked == {
        "rule_sweep_point_wildcards_mine_1x1-b2": ("1", "NO"),
        "rule_sweep_point_wildcards_mine_2x1-b2": ("2", "NO"),
    }
    (start,) = events(folder.root / "results/mine/sweep/2x1-b2", "start")
    assert (start["tags"]["ranks"], start["tags"]["hosts"]) == (2, 2)
    rows = folder.read_json("results/mine/sweep.json")["rows"]
    assert [(row["status"], row["baseline"]) for row in rows] == [("measured", "1x1-b2")] * 2
