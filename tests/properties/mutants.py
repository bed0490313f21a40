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
        "core/calls/matcher.py",
        "        self.take(call.scope, found)\n",
        "        self._set_free({found})\n",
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
        "runtime/recording/recorder.py",
        "key = earlier.idempotency_key",
        "key = uuid_text(earlier.idempotency_key)",
        "recovery",
    ),
    Mutant(
        "a subgraph that had finished runs again on recovery",
        "runtime/execution/subgraph.py",
        "return finished_call(run, child)",
        "del recorder.task.children[call]",
        "recovery",
    ),
    Mutant(
        "an input cut off from its barrier is lost",
        "runtime/execution/start.py",
        "    apply_pending_update(run, inherited=True)\n",
        "    run.frame.intent = None\n",
        "recovery",
    ),
    Mutant(
        "a cached projection shares its tasks with its copies",
        "core/projection.py",
        "{task.id: task.copy() for task in tasks}",
        "{task.id: task for task in tasks}",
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
        'rewind(writer, place.thread, place.offset, "redo", metadata)',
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
        '"its routes changed", before, after,',
        '"its routes changed", before, before,',
        "replay",
    ),
    Mutant(
        "a replay takes 1.0 for 1",
        "replay/comparison.py",
        "agree := alike(expected, actual)",
        "agree := expected == actual",
        "replay",
    ),
    Mutant(
        "a receiver's attributes do not tell calls apart",
        "runtime/calls/traits.py",
        'key.startswith("_") else found.traits)',
        'key.startswith("_") else {})',
        "world",
    ),
    Mutant(
        "a receiver's counter tells calls apart",
        "core/fold.py",
        "for name in event.changed:",
        "for name in ():",
        "world",
    ),
    Mutant(
        "credentials do not choose among equal calls",
        "runtime/calls/descriptions.py",
        "if credentials and text is None:",
        "if False:",
        "world",
    ),
    Mutant(
        "a tenant keeps the result that was another's",
        "core/calls/guesses.py",
        "        self.wrong: dict[str, _Distance] = {}",
        "        self.wrong = type('Forgetful', (dict,), {'__setitem__': lambda *_: None})()",
        "world",
    ),
    Mutant(
        "a failure goes to whichever of two equal calls comes first",
        "core/calls/guesses.py",
        "if _is_failure(task, call)]",
        "if False]",
        "world",
    ),
    Mutant(
        "calls that start in another order raise a false alarm",
        "core/calls/matcher.py",
        " or self.doubts.any_dispelled",
        "",
        "world",
    ),
    Mutant(
        "a retry makes again a failed call that the node went on from",
        "core/calls/invalidation.py",
        " and not progress.went_on_from(record)",
        "",
        "world",
    ),
    Mutant(
        "an at-most-once call is repeated after a failure",
        "core/calls/decision.py",
        'if call.kind == "ordinary" or tried.status == "suspended":',
        "if True:",
        "world",
    ),
    Mutant(
        "an at-most-once call is repeated with other arguments after an edit",
        "core/calls/decision.py",
        '(rival.relation != "edited" or call.kind == "at_most_once")',
        'rival.relation != "edited"',
        "world",
    ),
    Mutant(
        "an at-most-once call is repeated after a rewind or a live fork",
        "runtime/recording/forks.py",
        "seen.left or left_behind(calls, call, self._left)",
        "seen.left",
        "world",
    ),
    Mutant(
        "an at-most-once call is repeated after a new input",
        "core/calls/evidence.py",
        "left = left_behind(calls, call, calls.projection.left)",
        "left = None",
        "world",
    ),
    Mutant(
        "one leave covers every later try of a call",
        "runtime/recording/confirmations.py",
        " and int(tries) == self._tries(shown)",
        "",
        "world",
    ),
    Mutant(
        "an experiment makes an ordinary call unasked",
        "core/calls/decision.py",
        "seen.is_experiment and not seen.is_allowed:",
        'seen.is_experiment and call.kind == "at_most_once":',
        "world",
    ),
    Mutant(
        "an experiment writes to the real store",
        "runtime/recording/forks.py",
        "        if is_experiment:\n",
        "        if False:\n",
        "world",
    ),
    Mutant(
        "an experiment is served another receiver's result",
        "runtime/recording/ancestors.py",
        "return is_same(call, record, counters, edited=True)",
        "return True",
        "world",
    ),
    Mutant(
        "an experiment is served one result twice",
        "runtime/recording/forks.py",
        "        ancestor.take(number)\n",
        "",
        "world",
    ),
    Mutant(
        "a subgraph call is served whatever its input",
        "runtime/recording/subgraph_matcher.py",
        "if is_alike and same(first.input, new.given):",
        "if is_alike:",
        "world",
    ),
    Mutant(
        "an answer goes to the question that an edit has changed",
        "runtime/recording/interrupt_matcher.py",
        "first if is_own_edit or not bind else None",
        "first",
        "world",
    ),
    Mutant(
        "an answer that brings an edit overrides an earlier edit",
        "runtime/execution/start.py",
        "not (question.edits == edits < writer.projection.edits)",
        "not (edits < writer.projection.edits)",
        "world",
    ),
    Mutant(
        "a migration leaves a finished call under its old name",
        "core/renaming.py",
        "name = self._effects.get(record.name, record.name)",
        "name = record.name",
        "migration",
    ),
    Mutant(
        "a migration leaves the old names among a join's arrivals",
        "core/renaming.py",
        "else [self.node(name) for name in tree]",
        "else tree",
        "migration",
    ),
    Mutant(
        "after a migration, a subgraph that keeps no log comes to other ids",
        "core/renaming.py",
        "if nodes and has_unlogged_subgraph(task):",
        "if False:",
        "migration",
    ),
    Mutant(
        "a migration leaves the old keys in the input of a subgraph",
        "core/renaming.py",
        "input=own.keyed(child.input),",
        "input=child.input,",
        "migration",
    ),
]


def first_failure(copy, suspect):
    """The first property that fails on the copy, and with what error; or None."""
    modules = sorted(path.name for path in (copy / "tests/properties").glob("test_*.py"))
    modules.remove("test_mutants.py")  # It would catch every bug, by its text alone.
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
