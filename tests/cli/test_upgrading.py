"""`check` and `migrate`, as a deploy script uses them."""

from pathlib import Path

from tests.cli.support import data, error, module, out

AGENT = """
def version(node, key):
    state = TypedDict("Claim", {key: int, "currency": str, "closed": bool}, total=False)
    builder = StateGraph(state).add_node(node, lambda _: {"closed": interrupt("Close?")})
    return builder.add_edge(START, node)

old, new = version("review", "total"), version("approve", "amount")
"""
MIGRATE = ["migrate", "agent:new", "agent.db", "--rename-node", "review=approve"]


def test_a_deploy():
    module(AGENT)
    for thread in "a", "b":
        out("run", "agent:old", "agent.db", thread, "--input", '{"total": 5}')
    stored = Path("agent.db").read_bytes()
    report = out("check", "agent:new", "agent.db", code=1)
    assert "Each of 2 threads is waiting to run node 'review'" in report
    assert "--rename-key total=NEW" in report
    assert report.endswith("    a\n    b\n\nChecked 2 unfinished threads: 2 did not pass.\n")
    causes = data("check", "agent:new", "agent.db", "b", code=1)["causes"]
    assert [(each["kind"], each["threads"]) for each in causes] == [("node", ["b"]), ("key", ["b"])]

    assert "2 cannot be" in out(*MIGRATE, code=1)
    whole = *MIGRATE, "--rename-key", "total=amount", "--set", "currency=EUR"
    assert data(*whole, "--dry-run")["migrated"] == ["a", "b"]
    assert Path("agent.db").read_bytes() == stored
    assert "key total → amount: 2 threads" in out(*whole, "--actor", "ops")
    assert out("check", "agent:new", "agent.db").endswith("none is held up.\n")
    assert "migrated: node review → approve, key total → amount" in out(
        "why", "agent.db", "a", "amount"
    )
    out("resume", "agent:new", "agent.db", "a", "--answer", "true")
    assert "no divergence" in out("replay", "agent:new", "agent.db")

    assert "not of the form OLD=NEW" in error(*MIGRATE, "--rename-key", "total")
    assert "Did you mean 'amount'" in error(*MIGRATE, "--rename-key", "total=amont")
    error("migrate", "agent:new", "typo.db", "--drop-key", "total")
    assert not Path("typo.db").exists()
