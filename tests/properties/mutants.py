"""Show that the properties can fail: plant bugs, one at a time, in a copy of the package.

    python -m tests.properties.mutants [WORDS ...]

With WORDS, only the bugs whose description has one of them. Exits non-zero if a bug survives, or if
the line that it replaces has changed, in which case its entry below needs bringing up to date.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Mutant(NamedTuple):
    bug: str
    file: str
    right: str
    wrong: str
    suspect: str  # the test module to try first


MUTANTS = [
    Mutant(
        "writes are applied in the order routed, not by name",
        "core/planner.py",
        "in sorted(pulls)",
        "in pulls",
        "supersteps",
    ),
    Mutant(
        "writes are applied in the order finished",
        "core/fold.py",
        "task.to_parent = event.to_parent",
        "task.to_parent, frame.tasks[task.id] = event.to_parent, frame.tasks.pop(task.id)",
        "supersteps",
    ),
    Mutant(
        "a join is not marked as seen once it has fired",
        "core/merging.py",
        "changed = consume and channel.consume()",
        "changed = False",
        "supersteps",
    ),
    Mutant(
        "a deferred node does not wait for Sends",
        "core/planner.py",
        "(pushes or frame.tasks or",
        "(frame.tasks or",
        "supersteps",
    ),
    Mutant(
        "ephemeral values outlive their step",
        "core/barrier.py",
        "consumed, age=ends_step)",
        "consumed, age=False)",
        "supersteps",
    ),
    Mutant(
        "the fold extends a list in place",
        "core/fold.py",
        "new = old.copy()",
        "new = old",
        "supersteps",
    ),
    Mutant(
        "a node is handed the state's own lists",
        "runtime/state/inputs.py",
        "        if type(tree) in SCALARS:",
        "        if type(tree) in SCALARS or key == 'trail' and tree is not MISSING:",
        "supersteps",
    ),
    Mutant(
        "a wide state is read from a stale template",
        "runtime/state/inputs.py",
        "trees[key] = values[key]",
        "pass",
        "supersteps",
    ),
    Mutant(
        "a change of type or key order counts as no change",
        "core/merging.py",
        "    if not compact:\n",
        "    if old == new:\n        return []\n    if not compact:\n",
        "supersteps",
    ),
    Mutant(
        "what a custom channel saves is not folded",
        "core/fold.py",
        "_change(frame.saved, key, change, written.get(key, ()))",
        "key.startswith('join:') and _change(frame.saved, key, change, written.get(key, ()))",
        "supersteps",
    ),
    Mutant(
        "two identical calls of an effect count as one",
        "runtime/journal.py",
        "self._next_unkeyed(call)",
        "self._unkeyed(call, 0)",
        "supersteps",
    ),
    Mutant(
        "a finished task runs again on resuming",
        "runtime/execution/supersteps.py",
        "tasks = run.frame.unfinished()",
        "tasks = list(run.frame.tasks.values())",
        "supersteps",
    ),
    Mutant(
        "a snapshot forgets the effects of open tasks",
        "log/snapshots.py",
        "_each(EffectRecord, task.effects)",
        "{}",
        "recovery",
    ),
    Mutant(
        "a snapshot forgets an input that awaits its barrier",
        "log/snapshots.py",
        "frame.intent = PendingUpdate(source, mode, [_task(author) for author in authors])",
        "frame.intent = None",
        "recovery",
    ),
    Mutant(
        "a call cut short is repeated under a new idempotency key",
        "runtime/journal.py",
        "key = record.idempotency_key",
        "key = uuid_text(record.idempotency_key)",
        "recovery",
    ),
    Mutant(
        "a subgraph that had finished runs again on recovery",
        "runtime/execution/lifecycle.py",
        "return finished_call(run, child)",
        "del journal.task.children[call]",
        "recovery",
    ),
    Mutant(
        "an input cut off from its barrier is lost",
        "runtime/execution/start.py",
        "    settle(run, inherited=True)\n",
        "    run.frame.intent = None\n",
        "recovery",
    ),
    Mutant(
        "a cached projection shares its tasks with its copies",
        "core/projection.py",
        "{key: task.copy() for key, task in self.tasks.items()}",
        "dict(self.tasks)",
        "histories",
    ),
    Mutant(
        "a stale cache outlives the deletion of its thread",
        "log/repository.py",
        "return row is not None and row.hash == projection.hash",
        "return row is not None",
        "histories",
    ),
    Mutant(
        "a rewind goes on from the head",
        "runtime/execution/time_travel.py",
        'writer.branch(place.thread, place.offset, "redo", metadata)',
        "pass",
        "histories",
    ),
    Mutant(
        "an edit ignores the finished tasks of its step",
        "runtime/execution/update_state.py",
        "    _apply_finished(run)\n",
        "",
        "recovery",
    ),
    Mutant(
        "a write repeats the whole value that it adds to",
        "core/packing.py",
        "if size > WORTH_A_DELTA and",
        "if size < 0 and",
        "reading",
    ),
    Mutant(
        "the hash leaves out the time",
        "log/chain.py",
        r"\n{at}\n",
        r"\n",
        "replay",
    ),
    Mutant(
        "a read does not check the hash",
        "log/chain.py",
        "at, payload) != stored:",
        "at, payload) is None:",
        "replay",
    ),
    Mutant(
        "a replay does not compare routes",
        "replay/comparison.py",
        '"its routes changed", before, after)',
        '"its routes changed", before, before)',
        "replay",
    ),
    Mutant(
        "a replay takes 1.0 for 1",
        "replay/comparison.py",
        "agree := alike(expected, actual)",
        "agree := expected == actual",
        "replay",
    ),
]


def first_failure(copy, suspect):
    """The first property that fails on the copy, and with what error; or None."""
    modules = sorted(path.name for path in (copy / "tests/properties").glob("test_*.py"))
    modules.sort(key=lambda name: suspect not in name)
    # `python -m` puts the working directory first on the path, ahead of any installed package.
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--hypothesis-profile=unshrunk"]
    command += [f"tests/properties/{name}" for name in modules]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    failed = re.search(r"^FAILED tests/properties/(\S+)", done.stdout, re.MULTILINE)
    if failed is None:
        sys.exit(f"The tests could not run:\n{done.stdout}{done.stderr}")
    error = re.search(r"^[E|+ ]+([\w.]*(Error|Failed|Failure)\b|assert)", done.stdout, re.MULTILINE)
    return f"{failed[1]} ({error[1] if error else 'failed'})"


def trial(copy, mutant):
    """Whether the bug was caught, and a line that says how."""
    path = copy / "eventpregel" / mutant.file
    source = path.read_text()
    if source.count(mutant.right) != 1:
        return False, f"OUT OF DATE: {mutant.file} has its line {source.count(mutant.right)} times"
    path.write_text(source.replace(mutant.right, mutant.wrong))
    try:
        caught_by = first_failure(copy, mutant.suspect)
    finally:
        path.write_text(source)
    return caught_by is not None, caught_by or "SURVIVED"


def main(words):
    chosen = [m for m in MUTANTS if not words or any(word in m.bug for word in words)]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("eventpregel", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if failing := first_failure(copy, ""):
            sys.exit(f"{failing} fails with no bug planted. Mend that first.")
        caught = 0
        for mutant in chosen:
            was_caught, how = trial(copy, mutant)
            caught += was_caught
            print(f"{mutant.bug}: {how}", flush=True)
    print(f"{caught} of {len(chosen)} planted bugs were caught.")
    return caught < len(chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
