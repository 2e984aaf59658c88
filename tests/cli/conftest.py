import json
import sys
from dataclasses import dataclass

import pytest
import zarr

import reference
from eigenfold.cli import main


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def fields(self):
        assert self.code == 0, self.err
        return {
            name: value.strip() for name, value in (line.split("  ", 1) for line in self.out.splitlines())
        }

    @property
    def error(self):
        """The one line on standard error besides the progress, whose lines start with the date."""
        (line,) = (line for line in self.err.splitlines() if not line[:4].isdigit())
        assert line.startswith("error: ")
        assert self.code != 0
        assert self.out == ""
        return line


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command line in `tmp_path`. What would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["eigenfold", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Ran(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def rows(tmp_path):
    """The values of rows.zarr."""
    rows = reference.s_curve(500)
    zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(128, 3))
    return rows
