import shlex

import pytest

from secagg._cli import main


class Shell:
    """Runs `secagg` command lines in this process, in a scratch folder."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        self.out, self.err = self._capsys.readouterr()
        return status

    def __call__(self, line):
        assert self.run(line) == 0, self.err
        return self.out

    def fails(self, line):
        """Return the error, which must be one line that the product meant to print."""
        assert self.run(line) != 0
        *notes, error = self.err.splitlines()
        assert error.startswith("secagg: error: ")
        assert all(note.startswith("secagg: note: ") for note in notes)
        assert "SECAGG_TRACEBACK" not in error
        return error


@pytest.fixture
def secagg(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)
