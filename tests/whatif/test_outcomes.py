"""What a what-if makes of a change, and what it reports."""

import inspect
import os
import runpy
import socket

import pytest

from eventpregel import Command, EventLog, LogError, UnknownThreadError, diff, status, what_if
from eventpregel.log.encryption.keys import generate_key
from tests.properties.driving import restore, rows
from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401
from tests.whatif.claims import MADE, cautious, claims, on, outcomes, record

ALL_SAME = dict.fromkeys(["large", "middle", "small", "waiting"], "same")


def test_with_unchanged_code_all_are_the_same_and_nothing_is_called_or_written():
    log = record()
    before = [rows(log, thread) for thread in log.threads()]
    report = what_if(claims(log), log)
    assert (outcomes(report), MADE) == (ALL_SAME, [])
    assert (report.calls.reused, report.calls.reused_tokens, report.calls.live) == (7, 40, 0)
    what_if(claims(log, limit=0, prompt="Weigh"), log, answer=True)
    assert [rows(log, thread) for thread in log.threads()] == before


def test_a_new_rule_is_summed_up_with_the_event_at_which_it_flips():
    log = record(more=40)
    report = what_if(claims(limit=50, prompt="Weigh"), log, compare="decision", answer=True)
    assert str(report).split("\n") == [
        "44 threads: 3 same, 41 changed, 0 stopped, 0 failed.",
        "  decision: pay → review, 41",
        "Calls: 43 reused, 44 live, 0 faked. Tokens: 0 reused, 440 spent.",
    ]
    assert {name for name, _ in MADE} == {"model"}
    found = next(each for each in report.threads if each.thread == "middle")
    assert (found.changes[0].old, found.changes[0].new) == ("pay", "review")
    assert "the arguments of model() changed" in found.reason
    [event] = log.events("middle", start=found.flip.offset, stop=found.flip.offset)
    assert (event.writes, found.flip.node) == ([("decision", "pay")], "decide")


def test_a_changed_call_whose_result_changes_nothing_is_the_same():
    assert outcomes(what_if(claims(prompt="Weigh"), record())) == ALL_SAME
    assert len(MADE) == 4


def test_new_code_may_live_in_another_module():
    copy = runpy.run_path(inspect.getfile(claims), run_name="claims_v2")
    assert outcomes(what_if(copy["claims"](prompt="Weigh"), record())) == ALL_SAME


def test_a_new_question_stops_its_thread_and_gets_no_recorded_answer():
    report = what_if(claims(limit=50, question="Really pay {}?"), record())
    assert outcomes(report) == dict.fromkeys(ALL_SAME, "stopped") | {"small": "same"}
    assert [str(line) for line in report.summary] == [
        "decision: pay → review, 1",
        "stopped: review asks a new question, 3",
    ]


def test_an_answer_goes_to_new_questions_only():
    asked = []
    report = what_if(claims(limit=50), record(), answer=lambda question: asked.append(question))
    assert (asked, outcomes(report)) == (["Pay 80?"], ALL_SAME | {"middle": "changed"})
    assert "(calls): no longer pay()" in report.threads[1].summary


def test_a_thread_that_no_longer_waits_has_changed():
    [found] = what_if(claims(limit=500), record(), "waiting", fake={"pay": "ok"}).threads
    assert "(ending): waiting at review → done" in found.summary


def test_a_changed_payment_stops_its_thread_even_with_the_answer_that_would_make_it():
    report = what_if(claims(fee=1), record(), answer="call")
    assert outcomes(report) == dict.fromkeys(ALL_SAME, "stopped") | {"waiting": "same"}
    assert "pay({amount: 199})" in report.threads[0].reason
    assert MADE == []


def test_a_fake_stands_in_for_changed_calls_only():
    fake = {"pay": lambda amount: f"faked {amount}", "model": {"text": "high"}}
    [found] = what_if(claims(fee=1), record(), ["small"], fake=fake).threads
    assert found.summary == "receipt: paid 10 → faked 9; (calls): new or changed pay()"
    [found] = what_if(claims(prompt="Weigh"), record(), ["small"], fake=fake).threads
    assert (found.summary, found.calls.faked, MADE) == ("risk: low → high", 1, [])


def test_a_fake_that_does_not_fit_is_named():
    [found] = what_if(claims(fee=1), record(), "small", fake={"pay": lambda sum: 0}).threads
    assert (found.outcome, "The fake does not fit pay(amount)" in found.reason) == ("failed", True)


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_limit_on_live_calls_is_for_all_threads_and_processes(jobs):
    seen = []
    options = {"max_live_calls": 5, "jobs": jobs, "each": seen.append}
    report = what_if(claims(prompt="Weigh"), log := record(more=20), **options)
    assert (report.calls.live, report.outcomes["same"], report.outcomes["stopped"]) == (5, 5, 19)
    assert ([each.thread for each in seen], report.threads) == (log.threads(), [])
    assert len(MADE) == (5 if jobs == 1 else 0)


def test_an_error_fails_its_own_thread_alone():
    report = what_if(claims(note=lambda s: 1 / (s["amount"] - 80)), record(), compare="receipt")
    assert outcomes(report) == ALL_SAME | {"middle": "failed"}
    assert str(report.summary[0]) == "failed: ZeroDivisionError in assess, 1"


def test_a_damaged_thread_fails_alone():
    log, damaged = record(), [list(row) for row in rows(record(), "small")]
    for row in damaged:
        row[0] = "damaged"
    assert outcomes(what_if(claims(), restore(log, damaged))) == ALL_SAME | {"damaged": "failed"}


def test_an_unmarked_connection_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        app = claims(note=lambda state: socket.create_connection(server.getsockname()))
        [found] = what_if(app, record(), "small").threads
    assert (found.outcome, "outside any effect" in found.reason) == ("stopped", True)


@pytest.mark.parametrize("where", ["file", "postgres"])
def test_kept_branches_can_be_read_and_are_not_paid_for_again(where, tmp_path, request):
    url = request.getfixturevalue("postgres_url") if where == "postgres" else None
    source, into = (url, tmp_path / "b.db") if url else (tmp_path / "a.db", tmp_path / "b.db")
    record(EventLog(source, fsync=False)).close()
    first = what_if(cautious, source, into=into, answer=True)
    second = what_if(cautious, source, into=into, answer=True, jobs=2)
    assert (first.calls.live, second.calls.live, second.calls.reused_tokens) == (4, 0, 40)
    assert outcomes(first) == outcomes(second)
    with EventLog(into) as log:
        assert log.verify().ok
        assert not diff(log, "small", None, second.threads[2].branch)
        assert log.state("middle-whatif-2")["decision"] == "review"
        answers = [e for e in log.events("middle-whatif-2") if e.kind == "interrupt_answered"]
        assert [event.actor for event in answers] == ["whatif"]
        assert status(log, "middle-whatif-2").experiment
    with pytest.raises(LogError, match="never writes"):
        what_if(cautious, source, into=f"{url}?application_name=x" if url else source)


def test_branches_are_kept_on_postgres(postgres_url):  # noqa: F811
    log = record()
    assert [what_if(cautious, log, into=postgres_url).calls.live for _ in range(2)] == [4, 0]


def test_an_earlier_fake_is_not_served_and_a_stopped_branch_can_be_answered():
    log, into = record(), EventLog()
    what_if(claims(fee=1), log, "small", into=into, fake={"pay": "faked"})
    [found] = what_if(claims(fee=1), log, "small", into=into).threads
    assert found.outcome == "stopped"
    done = claims(into, fee=1).invoke(Command(resume={"result": "by hand"}), on(found.branch))
    assert (done["receipt"], MADE) == ("by hand", [])


def test_an_encrypted_log_s_branches_are_encrypted(tmp_path):
    pytest.importorskip("cryptography")
    log = record(EventLog(tmp_path / "a.db", key=(key := generate_key()), fsync=False))
    runs = [what_if(cautious, log, into=tmp_path / "b.db", answer=True) for _ in range(2)]
    assert [each.calls.live for each in runs] == [4, 0]
    assert not any(b"Weigh" in file.read_bytes() for file in tmp_path.iterdir())
    with EventLog(tmp_path / "b.db", key=key) as kept:
        assert kept.state("middle-whatif-1")["decision"] == "review"
    with pytest.raises(LogError, match="is encrypted, and"):
        what_if(cautious, log, into=EventLog())


def test_mistakes_are_named_before_anything_is_called(tmp_path):
    log, other = record(EventLog(tmp_path / "a.db", fsync=False)), record()
    os.link(tmp_path / "a.db", tmp_path / "link.db")
    for options, error, message in [
        ({"compare": "decison"}, ValueError, "Did you mean 'decision'"),
        ({"threads": ["smal"]}, UnknownThreadError, "Did you mean 'small'"),
        ({"fake": "pay"}, TypeError, "names of effects"),
        ({"max_live_calls": -1}, ValueError, "from 0 up"),
        ({"jobs": 0}, ValueError, "from 1 up"),
        ({"answers": True}, TypeError, "answer"),
        ({"into": log}, LogError, "never writes"),
        ({"into": tmp_path / "link.db"}, LogError, "never writes"),
        ({"into": other}, LogError, "already has a thread 'large'"),
    ]:
        with pytest.raises(error, match=message):
            what_if(cautious, log, **options)
    assert MADE == []
