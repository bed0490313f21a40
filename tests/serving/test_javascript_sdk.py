"""Runs `client.mjs` against a real server. `.ci/run` installs the SDK that it needs."""

# isort: off
from tests.serving.servers import serving

import os
import shutil
import subprocess
from pathlib import Path

from eventpregel import create_app
from tests.serving.served import GRAPHS
from tests.storage.postgres_server import unavailable

FOLDER = Path(os.environ.get("EVENTPREGEL_JS_SDK") or Path(__file__).parents[2] / ".venv" / "js")
TOKEN = "a token for the test"


def test_the_javascript_sdk(log, tmp_path):
    if not (shutil.which("node") and (FOLDER / "node_modules/@langchain/langgraph-sdk").is_dir()):
        unavailable(f"It needs node, and: npm install --prefix {FOLDER} @langchain/langgraph-sdk")
    with serving(create_app(GRAPHS, log, auth={TOKEN: "js"}, grace=0)) as url:
        script = Path(__file__).with_name("client.mjs")
        command = ["node", script, FOLDER, url, TOKEN, tmp_path / "gate"]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout.split()[-1:]) == (0, ["store"]), ran.stderr
