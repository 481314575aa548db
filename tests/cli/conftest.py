import pytest

from s4ext.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `s4ext` in an empty folder. Gives its exit status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, *capsys.readouterr()

    return command
