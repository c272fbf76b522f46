import subprocess

from snakelm.cli.init import init
from snakelm.workflow.project import Project


def test_a_folder_with_older_rules_is_told_how_to_renew_them(tmp_path, monkeypatch, capsys):
    def said():
        Project({}, is_main=True)
        return capsys.readouterr().err

    init(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "workflow/rules/data.smk").write_text("# edited\n")
    assert not said()

    (tmp_path / "workflow/rules/sweep.smk").unlink()
    notice = said()
    assert "earlier release" in notice
    subprocess.run(notice[notice.index("cp -r") :], shell=True, check=True)
    assert not said()
