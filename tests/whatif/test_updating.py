"""Accepting a change to a recording."""

import random

import pytest

from eventpregel import Command, EventLog, LogError, UpdateError, update_recording
from eventpregel.log.encryption.keys import generate_key
from eventpregel.whatif.updating import Updater
from tests.whatif.claims import MADE, claims, on, record


@pytest.fixture
def file(tmp_path):
    record().export("large", path := tmp_path / "large.jsonl")
    return path


def test_with_unchanged_code_the_file_is_not_touched(file):
    before = file.read_bytes(), file.stat().st_mtime_ns
    assert not update_recording(claims(), file)
    assert not update_recording(claims(note=lambda state: random.random()), file, ignore=["note"])
    assert ((file.read_bytes(), file.stat().st_mtime_ns), MADE) == (before, [])


def test_a_changed_prompt_is_asked_anew_and_the_payment_is_not_repeated(file):
    for prompt in "Weigh", "Judge", "Assess":
        assert update_recording(claims(prompt=prompt), file)
        assert claims(prompt=prompt).replay(file).ok
        assert not update_recording(claims(prompt=prompt), file)
    assert [("model", f"{prompt} 200") for prompt in ("Weigh", "Judge", "Assess")] == MADE
    with EventLog() as log:
        assert (log.load(file), log.state("large")["receipt"]) == (["large"], "paid 200")


def test_a_changed_payment_needs_a_fake_and_the_lines_before_it_stay(file):
    before = file.read_text().splitlines()
    with pytest.raises(UpdateError, match=r"pay\(\{amount: 199\}\).*fake="):
        update_recording(claims(fee=1), file)
    assert file.read_text().splitlines() == before
    assert update_recording(claims(fee=1), file, fake={"pay": "faked"})
    assert (file.read_text().splitlines()[: len(before) - 7], MADE) == (before[:-7], [])
    assert claims(fee=1).replay(file).ok


def test_code_that_does_not_repeat_itself_is_not_accepted(file):
    before = file.read_bytes()
    with pytest.raises(UpdateError, match="does not do the same twice"):
        update_recording(claims(note=lambda state: random.random()), file)
    assert file.read_bytes() == before


def test_a_stubbed_node_is_not_run(file):
    assert update_recording(claims(prompt="Weigh", fee=1), file, stub=["pay"])
    assert claims(prompt="Weigh").replay(file, stub=["pay"]).ok


def test_a_fork_keeps_its_name_when_its_ancestor_diverges(file):
    app = claims(log := record())
    log.fork("waiting", into="fork")
    app.invoke(Command(resume=False), on("fork"))
    log.export("fork", file)
    assert update_recording(claims(prompt="Weigh"), file)
    assert claims(prompt="Weigh").replay(file).thread == "fork"


def test_an_encrypted_recording_stays_encrypted_and_a_log_is_refused(file, tmp_path, monkeypatch):
    pytest.importorskip("cryptography")
    monkeypatch.setenv("EVENTPREGEL_KEY", generate_key())
    record(EventLog(tmp_path / "a.db", fsync=False)).export("large", file)
    assert update_recording(claims(prompt="Weigh"), file)
    assert claims(prompt="Weigh").replay(file).ok
    assert "Weigh" not in file.read_text()
    with pytest.raises(LogError, match="Only an export"):
        update_recording(claims(), tmp_path / "a.db")


def test_a_scenario_runs_as_an_experiment_and_may_itself_have_changed(file):
    def update(app, amount=200, answer=True, **options):
        def scenario(app, config):
            app.invoke({"amount": amount}, config)
            app.invoke(Command(resume=answer), config)

        with Updater(app, options) as updater:
            return updater.update_by(file, scenario).has_changed

    before = file.read_bytes()
    assert not update(claims())
    assert not update(claims(fee=1), ignore=["amount"])
    with pytest.raises(UpdateError, match="amount: 250"):
        update(claims(), amount=250)
    assert file.read_bytes() == before
    assert update(claims(question="Really {}?"))
    assert update(claims(question="Really {}?"), answer=False)
    assert claims(question="Really {}?").replay(file).effects == 1
    assert MADE == [("model", "Assess 250")]
