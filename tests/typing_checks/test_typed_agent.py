"""A user's typed graph runs, and passes the strict mode of each type checker."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.typing_checks import typed_agent

ROOT = Path(__file__).parents[2]


def check(*command):
    ran = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_it_runs(capsys):
    asyncio.run(typed_agent.main())
    assert "{'pay': None}" in capsys.readouterr().out


def test_mypy_accepts_it():
    pytest.importorskip("mypy")
    check("mypy", "--strict", "--follow-imports=silent", typed_agent.__file__)


def test_pyright_accepts_it(tmp_path):
    pytest.importorskip("basedpyright")  # pyright, in a wheel that needs no further download
    (tmp_path / "agent.py").write_bytes(Path(typed_agent.__file__).read_bytes())
    settings = {
        "typeCheckingMode": "strict",
        "extraPaths": [str(ROOT)],
        "enableTypeIgnoreComments": True,
        "reportUnnecessaryTypeIgnoreComment": "error",
    }
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    check("basedpyright", "--project", tmp_path, "--pythonpath", sys.executable)
