"""The live page in a browser. Its server has tokens and an encrypted log, and is under a prefix."""

# isort: off
from tests.serving.servers import serving

import threading
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.routing import Mount

from eventpregel import START, Caller, Command, StateGraph, create_app, effect, interrupt
from eventpregel.examples import refund
from eventpregel.log.eventlog import repository_of
from eventpregel.server.page import lists, state
from eventpregel.viewer import document, page
from eventpregel.viewer.growing import GrowingDocument
from eventpregel.viewer.values import Values
from tests.encryption.support import opened
from tests.viewer import scenes
from tests.viewer.browser import Viewer, offsets_of
from tests.viewer.scenes import Notes, config

TOKENS = {"ada-" * 5: Caller("ada"), "eve-" * 5: Caller("eve", may=["read"])}
MARKUP = "<img src=x onerror=alert(1)></script>"
BIG = 2**63 + 1
TAGGED = {"$": "float", "v": "1", "also": "hidden"}
GATE = threading.Semaphore(0)


class Address(BaseModel):
    city: str


class Terms(BaseModel):
    approved: bool
    cents: int = Field(ge=1, description=MARKUP)
    speed: Literal["slow", "fast"] = "slow"
    to: Address | None
    tags: list[str] = []
    remark: str = "none"


@effect
def wire(amount):
    return "sent"


def work(state):
    assert GATE.acquire(timeout=60)
    return {"notes": ["worked"]}


def single(name, node):
    return StateGraph(Notes).add_node(name, node).add_edge(START, name).compile(name=name)


def approving_agent(mode):
    agents = pytest.importorskip("langchain.agents")
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    def pay(cents: int, memo: str) -> str:
        """Pay a customer."""
        return f"paid {cents} for {memo!r}"

    def mail(to: str) -> str:
        """Write to a customer."""
        return f"mailed {to}"

    calls = [
        ("pay", {"cents": BIG, "memo": "a\r\nb"}),
        ("mail", {"to": "a"}),
        ("mail", {"to": "b\u202e12", "cc": TAGGED}),
    ]
    calls = [{"name": name, "args": args, "id": str(at)} for at, (name, args) in enumerate(calls)]
    replies = [AIMessage("", tool_calls=calls if mode == "batched" else calls[:2]), "done"]
    rules = {"pay": True, "mail": {"allowed_decisions": ["approve", "reject"]}}
    guard = HumanInTheLoopMiddleware(rules, interrupt_mode=mode)
    model = Scripted(messages=iter(replies))
    return agents.create_agent(model, [pay, mail], middleware=[guard], name=mode)


def graphs():
    slow = StateGraph(Notes).add_sequence([(f"w{at}", work) for at in range(3)])
    return {
        "refund": refund.graph,
        "terms": single("terms", lambda _: {"verdict": interrupt(MARKUP, response_schema=Terms)}),
        "wire": single("wire", lambda _: {"verdict": [interrupt("Go?"), wire(40)]}),
        "slow": slow.add_edge(START, "w0").compile(name="slow"),
        **{mode: approving_agent(mode) for mode in ("batched", "per_call")},
    }


class Desk(Viewer):
    """The page, with the server's log and graphs at hand."""

    def __init__(self, page, url, runs):
        super().__init__(page)
        self.url, self.log, self.graphs = url, runs.log, runs.graphs

    def sign_in(self, token):
        self.page.fill("#sign-in input", token)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def start(self, graph, thread, given):
        return self.graphs[graph].invoke(given, config(thread, "customer")).get("__interrupt__")

    def choose(self, thread, question):
        self.open(f"view=inbox&thread={thread}&question={question.id}")
        self.page.wait_for_selector("#question .chain")

    def answer(self, outcome):
        self.page.click("button.primary")
        self.page.wait_for_selector(f".outcome :text('{outcome}')")

    def values(self, graph, thread):
        return self.graphs[graph].get_state(config(thread)).values


@pytest.fixture(scope="module")
def served(tab, tmp_path_factory):
    pytest.importorskip("cryptography")
    with opened(tmp_path_factory.mktemp("live") / "log.db") as log:
        app = create_app(graphs(), log, auth=TOKENS)
        lifespan = lambda _: app.router.lifespan_context(app)  # noqa: E731
        with (
            serving(Starlette(routes=[Mount("/agents", app)], lifespan=lifespan)) as url,
            tab.context.browser.new_context() as context,
        ):
            context.set_default_timeout(20_000)
            desk = Desk(context.new_page(), f"{url}/agents/", app.state.runs)
            desk.page.goto(f"{url}/agents")
            desk.sign_in("ada-" * 5)
            desk.page.wait_for_selector("#none:visible")
            yield desk


@pytest.fixture
def desk(served):
    """Fails the test if a script fails, or if a URL is not the server's or holds anything."""
    faults, allowed = [], ("", "about", "overview", "inbox", "thread", "question", "answer")
    urls = [served.url + (name and f"page/{name}") for name in allowed]
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda said: said.text.startswith("Failed to load") or faults.append(said.text),
        "dialog": lambda dialog: (faults.append("a dialog"), dialog.dismiss()),
        "request": lambda sent: sent.url.partition("#")[0] in urls or faults.append(sent.url),
    }
    for name, listener in listeners.items():
        served.page.on(name, listener)
    yield served
    served.page.unroute_all()
    for name, listener in listeners.items():
        served.page.remove_listener(name, listener)
    assert faults == []


def test_a_question_arrives_is_explained_and_is_answered_as_the_caller(desk):
    page, name = desk.page, f"a/{MARKUP}"
    page.click("#tabs a:has-text('Inbox')")
    desk.start("refund", name, {"request": refund.REQUEST})
    page.click("a.asked:has-text('kettle')")
    page.wait_for_selector("#question .chain")
    assert desk.text("#question .asking") == "Refund $80 for the kettle?"
    assert desk.text("#question .bar b") == name
    places = desk.texts("#question .chain > li > .line .place")
    assert (places[:2], places[-1]) == (["approve", "propose"], "classify")
    assert sorted(places[2:-1]) == sorted(refund.LOOKUPS)
    assert "amount: 80" in desk.texts("#question .written")

    page.fill("#question textarea", "yes")
    assert "not JSON" in desk.each("#question textarea", "e.validationMessage")[0]
    page.click("#question button:has-text('true')")
    page.dblclick("button.primary")
    page.wait_for_selector(".outcome :text('has finished')")
    answers = [event for event in desk.log.events(name) if event.kind == "interrupt_answered"]
    assert [(each.answer, each.metadata["actor"]) for each in answers] == [(True, "ada")]
    assert "receipt" in desk.values("refund", name)
    page.wait_for_selector("a.asked:has-text('kettle')", state="detached")
    page.click("#question :text('Open the timeline')")
    page.wait_for_selector("#status:text('done')")
    assert (desk.thread, desk.text("#verdict")) == (name, "✓ Chain verified")


def test_a_stale_answer_is_refused_and_the_page_says_so(desk):
    [question] = desk.start("wire", "stale", {})
    desk.choose("stale", question)
    desk.page.route("**/page/question", lambda route: route.abort())  # The page is not told.
    desk.page.wait_for_selector("#trouble:text('out of date')")
    desk.start("wire", "stale", Command(resume="first"))
    desk.page.fill("#question textarea", '"second"')
    desk.answer("Your answer was refused.")
    assert desk.values("wire", "stale")["verdict"] == ["first", "sent"]
    desk.page.unroute_all()
    desk.page.wait_for_selector(".outcome :text('no longer open')")
    assert desk.each("button.primary", "e.disabled") == [True]


def test_a_schema_becomes_a_form_and_an_invalid_answer_leaves_the_question_open(desk):
    page = desk.page
    [question] = desk.start("terms", "terms", {})
    desk.choose("terms", question)
    page.click("#question :text('Write JSON instead')")
    page.fill("#question textarea", '{"approved": true}')
    desk.answer("open again")
    assert "cents" in desk.text(".outcome")

    desk.open("view=inbox")
    desk.choose("terms", question)
    assert desk.text("#question .asking") == MARKUP
    page.click("#question label:text-is('No')")
    page.click("#question label:text-is('Address')")
    page.fill("#question label:has-text('City') textarea", 'Os"lo')
    for cents, is_valid in ("0", False), ("1.5", False), (str(BIG), True):
        page.fill("#question label:has-text('Cents') input", cents)
        assert desk.each("#question form", "e.checkValidity()") == [is_valid]
    desk.answer("has finished")
    expected = Terms(approved=False, cents=BIG, to=Address(city='Os"lo'))
    assert desk.values("terms", "terms")["verdict"] == expected


def test_langchains_tool_calls_are_approved_edited_and_rejected(desk):
    page, hello = desk.page, {"messages": [("user", "hello")]}
    decide = lambda at, label: page.click(f".action >> nth={at} >> label:text-is('{label}')")  # noqa: E731
    results = lambda mode: sorted(  # noqa: E731
        each.content for each in desk.values(mode, mode)["messages"] if each.type == "tool"
    )
    desk.choose("batched", *desk.start("batched", "batched", hello))
    page.wait_for_selector("a.asked[aria-current]")
    assert desk.text("a.asked[aria-current] .summary").startswith(f'pay {{"cents":{BIG},')
    assert "hidden" in desk.text(".action:last-child .entry:has(+ div .options)")
    assert desk.text(".action:last-child .entry .text") == "b\\u202e12"  # and not as "b21"
    offered = ["ApproveEditRejectRespond", "ApproveReject", "ApproveReject"]
    assert desk.texts(".action .options") == offered
    assert desk.each("#question form", "e.checkValidity()") == [False]
    for at, label in enumerate(["Edit", "Approve", "Reject"]):
        decide(at, label)
    page.fill(".action label:has-text('cents') textarea", str(BIG + 2))
    page.type(".action label:has-text('Reason') textarea", "too rude?")  # "?" is also a shortcut.
    desk.answer("has finished")
    said = "\n".join(results("batched"))
    assert all(part in said for part in (f"paid {BIG + 2} for 'a\\r\\nb'", "mailed a", "rude?"))
    assert "mailed b" not in said

    desk.choose("per_call", desk.start("per_call", "per_call", hello)[0])
    assert desk.texts(".action .options") == offered[:1]
    decide(0, "Approve")
    desk.answer("paused again")
    page.click(".outcome a")
    page.wait_for_selector(".action code:text-is('mail')")
    assert desk.texts(".action .options") == offered[1:2]
    decide(0, "Approve")
    desk.answer("has finished")
    assert results("per_call") == ["mailed a", f"paid {BIG} for 'a\\r\\nb'"]


def test_the_engines_confirmation_is_answered_from_its_thread(desk):
    desk.start("wire", "real", {})
    desk.log.fork("real", into="trial")
    desk.start("wire", "trial", Command(resume=1))
    desk.open("thread=trial")
    desk.page.click("#place a:text('Answer')")
    desk.page.click("#question label:text-is('Go on without it')")
    assert desk.text("#question .asking") == "Call wire?"
    assert "trial" not in desk.texts("a.asked b")
    desk.page.fill("#question textarea", '"pretended"')
    desk.answer("has finished")
    assert desk.values("wire", "trial")["verdict"] == [1, "pretended"]


def test_the_timeline_follows_a_run_unless_the_reader_has_gone_back(desk):
    page, log = desk.page, desk.log
    GATE.release(3)
    desk.start("slow", "slow", {})
    log.fork("slow", into="slow-fork")  # So the new events do not come just after the old ones.
    desk.open("view=threads&q=slow")
    page.click("a.thread:has(b[title='slow'])")
    page.wait_for_selector("#branches .fork")
    page.click("#clear")
    page.keyboard.press("End")
    run = threading.Thread(target=desk.start, args=("slow", "slow", {"topic": "again"}))
    run.start()
    try:
        page.wait_for_selector(".node[data-node='w0'][data-phase='running']")
        assert desk.text("#status") == "running"
        GATE.release()
        page.wait_for_selector(".node[data-node='w1'][data-phase='running']")
        page.keyboard.press("ArrowLeft")
        at = desk.offset
    finally:
        GATE.release(3)
        run.join()
    page.wait_for_selector("#status:text('done')")
    assert desk.offset == at
    offsets = offsets_of(log, "slow")
    assert desk.states("slow", offsets) == [log.state("slow", at=each) for each in offsets]


def test_subgraphs_read_the_same_when_their_events_come_one_at_a_time(log, viewer):
    scenes.nested(log)
    database = repository_of(log).database
    first, *rest = database.read("nested")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(database), "head", lambda *_: first)
        growing = GrowingDocument(log, ["nested"], Values())
    assert all(map(growing.extend, rest))
    whole, offsets = document(log), offsets_of(log, "nested")
    shown = viewer(page([whole])).states("nested", offsets, "inner")
    grown = viewer(page([whole | growing.since(0, 0)]))
    assert grown.states("nested", offsets, "inner") == shown
    assert grown.states("nested", offsets) == [log.state("nested", at=at) for at in offsets]


def test_the_overview_says_when_its_tables_are_built_and_turns_pages(desk, monkeypatch):
    for name in "abc":
        desk.start("wire", f"paged-{name}", {})
    monkeypatch.setattr(lists, "ROWS", 2)
    with monkeypatch.context() as patch:
        patch.setattr(state.Tables, "read", lambda *_: None)
        desk.open("view=threads&q=paged&sort=name")
        desk.page.wait_for_selector("#overview .building:has-text('being built')")
    desk.page.wait_for_selector("#overview .pager:has-text('1 to 2 of 3')")
    assert not desk.shows(".building")
    desk.page.click("#overview .pager :text('Next')")
    desk.page.wait_for_selector("#overview .pager:has-text('3 to 3 of 3')")
    assert desk.texts("a.thread b") == ["paged-c"]
    desk.open("thread=nobody")
    desk.page.wait_for_selector("#missing:has-text('nobody')")


def test_a_wrong_token_is_said_to_be_and_a_reader_cannot_answer(desk):
    [question] = desk.start("wire", "guarded", {})
    desk.choose("guarded", question)
    desk.page.click("#caller")
    desk.sign_in("wrong")
    desk.page.wait_for_selector("#sign-in :text('does not know')")
    desk.sign_in("eve-" * 5)
    desk.page.wait_for_selector("#question :text('You may not answer.')")
    assert not desk.shows("button.primary")
    desk.page.click("#caller")
    desk.sign_in("ada-" * 5)
    desk.page.wait_for_selector("#question button.primary")
