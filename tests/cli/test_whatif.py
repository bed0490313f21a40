"""`whatif` and `replay --update`."""

import csv
import io
import re
from html import unescape
from pathlib import Path
from urllib.parse import parse_qsl

from eventpregel import EventLog
from tests.audit.support import record_refund
from tests.cli.support import GRAPH, cli, data, error, module, out

CAPPED = "eventpregel.examples.refund:capped"
STAND_INS = ["--answer", "true", "--fake", "send_money=pretended"]


def test_the_report_says_what_changed_or_how_to_go_on(db):
    before = Path(db).read_bytes()
    assert out("whatif", GRAPH, db).startswith("2 threads: 2 same, 0 changed, 0 stopped, 0 failed.")
    assert "Answer it with --answer VALUE." in out("whatif", CAPPED, db)
    assert "with --fake send_money=VALUE." in out("whatif", CAPPED, db, "--answer", "true")
    assert "Raise --max-live-calls." in out("whatif", CAPPED, db, *STAND_INS, "--max-live-calls", 0)
    text = out("whatif", CAPPED, db, "paid", *STAND_INS, "--compare", "amount")
    assert re.search(r"paid +changed +\d+ propose +amount: 80 → 30\n", text)
    assert "\n  amount: 80 → 30, 1\nCalls: 4 reused, 1 live, 1 faked." in text
    assert Path(db).read_bytes() == before


def test_json_and_csv_hold_every_thread_and_nothing_that_a_node_prints(db):
    module("""
        from eventpregel.examples import refund
        graph = refund.build(lambda state: print("noise") or {"amount": 1})
    """)
    words = "whatif", "agent:graph", db, *STAND_INS, "--compare", "amount", "--into", "kept.db"
    found = data(*words, "--jobs", 2)
    assert [(each["thread"], each["outcome"]) for each in found["threads"]] == [
        ("paid", "changed"),
        ("waiting", "changed"),
    ]
    assert found["summary"] == [{"key": "amount", "text": "80 → 1", "threads": 2}]
    assert data("state", "kept.db", found["threads"][0]["branch"])["amount"] == 1
    first, _ = csv.DictReader(io.StringIO(out(*words, "--csv")))
    assert (first["amount_old"], first["amount_new"], first["live"]) == ("80", "1", "0")


def test_the_page_links_each_flip_to_its_comparison_and_shows_names_as_text(db):
    with EventLog(db, fsync=False) as log:
        record_refund(log, name := '<b>"&at=0#', True)
    cli("whatif", CAPPED, db, name, "--html", "a report.html", "--compare", "amount", *STAND_INS)
    page = Path("a report.html").read_text(encoding="utf-8")
    [_, (file, address)] = re.findall(r'href="\./([^"#]*)#([^"]*)"', page)
    assert (file, "<b>" in page) == ("a%20report.threads.html", False)
    assert Path("a report.threads.html").exists()
    link = dict(parse_qsl(unescape(address)))
    assert (link["thread"], link["with"]) == (name, f"{name}-whatif-1")


def test_mistakes_print_no_report(db):
    for words, message in [
        (["--compare", "amout", "--csv"], "Did you mean 'amount'"),
        (["pad", "--json"], "Did you mean 'paid'"),
        (["--into", db], "never writes"),
        (["--html", db], "Will not write over"),
        (["--html", "nowhere/report.html"], "Cannot write"),
        (["--fake", "pay"], "KEY=VALUE"),
        (["--answer", "1", "--answer", "2"], "one --answer"),
        (["--json", "--csv"], "not both"),
    ]:
        result = cli("whatif", GRAPH, db, *words, code=2)
        assert (result.stdout, message in result.stderr) == ("", True)


def test_update_rewrites_only_what_it_can_accept(db):
    files = [f"{thread}.jsonl" for thread in ("paid", "waiting")]
    for file in files:
        cli("export", db, file.removesuffix(".jsonl"), "-o", file)
    before = [Path(file).read_bytes() for file in files]
    assert data("replay", GRAPH, *files, "--update")["updated"] == []
    refused = cli("replay", CAPPED, *files, "--update", "--answer", "true", code=1)
    assert "Cannot update paid.jsonl. send_money(" in refused.stderr
    assert [Path(file).read_bytes() for file in files] == before
    assert data("replay", CAPPED, *files, "--update", *STAND_INS)["updated"] == files
    assert out("whatif", CAPPED, files[0]).startswith("1 thread: 1 same")
    assert "Only an export" in error("replay", CAPPED, db, "--update")
    assert "go with --update" in error("replay", CAPPED, *files, *STAND_INS)
