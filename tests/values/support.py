import os
import subprocess
import sys
from pathlib import Path

import orjson

from eventpregel.codec import ValueCodec


def stored(tree):
    """The tree as it comes back from a log."""
    return orjson.loads(orjson.dumps(tree))


def round_trip(value):
    return ValueCodec().decode(stored(ValueCodec().encode(value)))


def in_new_process(code, given=b"", **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=given,
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()
