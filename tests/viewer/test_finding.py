"""Finding things and getting back, in Chromium and in Firefox."""

import json
from functools import partial
from random import Random

import attrs
import pytest
from click.testing import CliRunner

from eventpregel import START, EventLog, RetryPolicy, StateGraph
from eventpregel.cli.commands.replaying import replay
from eventpregel.viewer import document, entries, render
from eventpregel.viewer import page as page_of
from tests.viewer import scenes
from tests.viewer.browser import find, offsets_of
from tests.viewer.test_state import assert_states_match

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@attrs.frozen
class Site:
    log: EventLog
    page: str
    desk: str


@pytest.fixture(scope="module")
def site():
    with EventLog() as log:
        scenes.desk(log)
        desk = render(log, source="desk.db")
        for scene in scenes.batch, scenes.prompts, scenes.twins, scenes.right_to_left, scenes.tall:
            scene(log)
        scenes.long_right_to_left(log)
        yield Site(log, render(log, source="agent.db"), desk)


@check
def the_overview_sorts_filters_and_searches(viewer, site):
    view = viewer(site.desk)
    page = view.page

    def names():
        return view.texts(".thread b")

    assert names()[:2] == ["order-11", "order-10"]
    assert view.texts(".chip") == ["all 14", "failed 1", "paused 1", "done 12"]
    assert view.row("order-3") == ["paused", 'decide asks "Refund order 3?"', "12"]
    assert view.row("what-if") == ["done", "", ""]  # It asked no model itself.
    page.click("#columns .name")
    assert names()[:5] == ["order-2", "what-if", "again", "order-0", "order-1"]
    assert view.texts(".thread.fork .name .pill") == ["experiment"] * 2
    page.click("#columns .status")
    assert names()[:2] == ["order-7", "order-3"]
    page.click("#experiments")
    assert len(names()) == 12
    page.click(".chip[value=failed]")
    assert names() == ["order-7"]
    page.click(".thread")
    assert view.text("#event h2") == "Run failed"
    view.back("#overview")
    assert names() == ["order-7"]
    view = viewer(site.desk, "view=threads&q=refund+order+2")
    assert names() == ["order-2", "what-if", "again"]  # The forks inherit the question.
    page.click(".thread:has(b[title=again])")
    assert (view.thread, view.text("#event mark")) == ("again", "Refund order 2")


@check
def back_and_escape_return_from_a_why_chain(viewer, site):
    view = viewer(site.desk, "thread=order-2")
    page, head = view.page, view.offset
    page.click("[data-key=verdict] .key")
    for leave in (
        lambda: view.back("#why .bar .link[hidden]"),
        lambda: page.keyboard.press("Escape"),
    ):
        page.click("#why .writer > .line")
        page.click("#why li:last-child > .line")
        assert view.offset == find(site.log, "order-2", "run_started")
        leave()
        assert view.offset == head
    assert not view.shows("#why")


@check
def the_why_panel_is_about_the_thread_in_sight(viewer, site):
    view = viewer(site.desk, "thread=order-2&why=verdict&kind=task_wrote")
    page = view.page
    assert (view.text("#why .leaf"), view.texts("#why .ask .actor")) == ("true", [scenes.APPROVER])
    page.click("#why .writer > .line")
    page.select_option("#thread", "what-if")
    assert (view.text("#why .leaf"), view.texts("#why .ask .actor")) == ("false", ["auditor"])
    assert view.value("#kind") == "task_wrote"
    view.each("#thread", "e.focus()")
    for key in "Home", "ArrowRight", "ArrowRight", "ArrowLeft":
        page.keyboard.press(key)
    assert (view.thread, view.offset) == ("what-if", 1)
    assert view.text("#why p") == "It has no value here."
    page.keyboard.press("ArrowDown")
    assert view.thread == "what-if"


@check
def a_comparison_keeps_both_sides_and_has_a_way_back(viewer, site):
    view = viewer(site.desk, "thread=order-2&at=3")
    page = view.page
    page.click("[aria-label='Compare with what-if']")
    view.back("#explorer")
    assert view.offset == 3
    page.click("[aria-label='Compare with what-if']")
    page.click('.side:last-child [data-offset="1"]')
    link, titles = view.link("with-at=1"), view.texts(".titles .dim")
    page.keyboard.press("Escape")
    assert (view.thread, view.offset) == ("order-2", 3)
    assert viewer(site.desk, link).texts(".titles .dim") == titles
    assert titles[1] == "what-if @1"
    page.click("#differences > .more")
    assert view.texts(".differs .new") == ["true", "false"]


@check
def a_link_that_leads_nowhere_says_so(viewer, site):
    view, head = viewer(site.desk), offsets_of(site.log, "order-1")[-1]
    for link, words in [
        ("thread=nobody", "no thread “nobody”"),
        ("thread=order-1&with=x", "no thread “x”"),
        ("thread=order-1&with=order-2&with-at=-1", "no offset -1"),
        ("thread=order-1&at=2&in=order-4", "does not inherit order-4 @2"),
        ("thread=order-1&at=999", f"no offset 999. Its offsets run from 0 to {head}"),
    ]:
        view.open(link)
        assert words in view.text("#missing p")
        assert not view.shows("#explorer")
    view.page.click("#missing button")
    assert (view.thread, view.offset) == ("order-1", head)


@check
def a_failed_run_leads_to_its_task(viewer, site):
    ended = find(site.log, "batch", "run_ended")
    view = viewer(site.page, f"thread=batch&at={ended}")
    view.page.click("#timeline .culprit")
    assert view.offset == find(site.log, "batch", "task_failed", then="raise")
    assert view.texts(".card[data-phase=failed] .sent") == ["document: “…137”"]
    assert "documents/archive/of/last/year/137" in view.text("#event")
    view.back(f'#timeline [data-offset="{ended}"][aria-current]')
    view.page.select_option("#kind", "Failures")
    assert sorted(view.texts(".card:has(.line.bad) .sent")) == ["document: “…137”"]
    assert view.texts(".card:has(.line.warn):not(:has(.line.bad)) .sent") == ["document: “…3”"]
    view.page.click("#clear")
    view.page.fill("#search", "year/137")
    assert view.texts(".card .sent") == ["document: “…137”"] * 2  # before the resume, and after


@check
def search_sees_whole_values_and_inherited_events_and_wraps(viewer, site):
    calls = offsets_of(site.log, "prompts", "effect_started")
    view = viewer(site.page, "thread=prompts-fork")
    page = view.page
    for order, call in zip((1041, 1042, 1043), calls, strict=True):
        page.fill("#search", f"order a-{order}")
        assert view.offsets("#timeline .card .line") == [call]
    page.fill("#search", "refund policy")
    visited = []
    for key in "Enter", "Enter", "Enter", "Enter", "Shift+Enter":
        page.keyboard.press(key)
        visited.append(view.offset)
    assert visited == [*calls, calls[0], calls[2]]
    assert (view.thread, view.text("#matches")) == ("prompts-fork", "3 of 3 matches")
    page.select_option("#kind", "Effects")
    page.click("#as-events")
    link = view.link("tab=events")
    view.open("thread=left")
    view.open(link)
    assert (view.thread, view.offset) == ("prompts-fork", calls[2])
    assert view.offsets("#timeline .sheet > .line") == calls
    assert view.value("#kind") == "Effects"


@check
def a_comparison_shows_every_difference(viewer, site):
    view = viewer(site.page, "thread=left&with=right")

    def both(selector):
        return [view.texts(f".differs > :{side}-child {selector}") for side in ("first", "last")]

    assert both(".leaf:has(.retyped) > span") == [["80", "int"], ["“80”", "str"]]
    assert both(".item:has(.new) .index") == [["3", "90"]] * 2
    assert both(".remark") == [[f"The keys are in another order: {k}"] for k in ("a, b", "b, a")]
    assert both(".text > .new") == [["1. ", "1."], ["2. ", "2."]]


# For each sentence in sight: whether its first word is right of the Latin one, and its last left.
ORDER = """(sentence) => {
  const words = sentence.split(" "), found = [];
  const texts = document.createTreeWalker(document.getElementById("app"), NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    const start = text.data.indexOf(sentence);
    if (start < 0 || text.parentElement.closest("select")) continue;
    const [first, latin, last] = [words[0], "iPhone", words.at(-1)].map((word) => {
      const range = new Range(), at = text.data.indexOf(word, start);
      range.setStart(text, at);
      range.setEnd(text, at + word.length);
      return range.getBoundingClientRect();
    });
    const precedes = (a, b) => a.x > b.x || a.bottom <= b.top + 2;
    if (first.width) found.push(precedes(first, latin) && precedes(latin, last));
  }
  return found;
}"""


@check
def right_to_left_text_keeps_its_order(viewer, site):
    asked = find(site.log, "hebrew", "interrupt_raised")
    view = viewer(site.page, f"thread=hebrew&at={asked}&why=topic")
    for control, least in (None, 9), ("#as-json", 9), ("#home", 2):
        if control:
            view.page.click(control)
        found = view.page.evaluate(ORDER, scenes.HEBREW)
        assert found == [True] * max(len(found), least), control


# Whether the word is what the reader sees at the place where it is laid out in the element.
IS_IN_SIGHT = """([selector, word]) => {
  const texts = document.createTreeWalker(document.querySelector(selector), NodeFilter.SHOW_TEXT);
  let text;
  while (!(text = texts.nextNode()).data.includes(word));
  const range = new Range(), at = text.data.indexOf(word);
  range.setStart(text, at);
  range.setEnd(text, at + word.length);
  const {x, y, width, height} = range.getBoundingClientRect();
  return document.elementFromPoint(x + width / 2, y + height / 2) === text.parentElement;
}"""


@check
def a_right_to_left_quote_is_cut_at_its_end(viewer, site):
    first = scenes.HEBREW.split()[0]
    for link, line in ("thread=long", ".card .line.ask"), ("view=threads&q=long", ".note.ask"):
        page = viewer(site.page, link).page
        page.wait_for_selector(line, state="attached")
        assert page.evaluate(IS_IN_SIGHT, [line, "reason"])
        assert page.evaluate(IS_IN_SIGHT, [line, first])


@check
def an_id_is_found_by_its_start_but_not_by_chance(viewer, site):
    asked = find(site.log, "order-3", "interrupt_raised")
    question = list(site.log.events("order-3"))[asked].id
    view = viewer(site.page, f"thread=order-3&tab=events&q={question[:8]}")
    assert asked in view.offsets("#timeline .line")
    view.page.fill("#search", question[:7])
    assert view.offsets("#timeline .line") == []


@check
def a_phone_shows_it_all(viewer, site):
    view = viewer(site.page, width=390)
    answered = find(site.log, "order-1", "interrupt_answered")
    boxes = "html, .pane, .bar, [role=group]:not(#graph), #event .actor"
    for link in (
        "view=threads",
        "thread=left&with=right",
        "thread=left",
        f"thread=order-1&at={answered}",
    ):
        view.open(link)
        spills = view.each(boxes, "e.scrollWidth > e.clientWidth && e.outerHTML.slice(0, 50)")
        assert not any(spills), (link, spills)
    assert view.text("#event .actor") == scenes.APPROVER
    assert min(view.each("#thread, #filters select", "e.offsetWidth")) > 70
    view.open(f"thread=batch&at={find(site.log, 'batch', 'run_ended')}")
    badge = "[data-node=summarize] .badge"
    picture, count = view.each(f"#graph svg, {badge}", "e.getBoundingClientRect().right")
    assert (view.text(badge).endswith("/200"), count <= picture) == (True, True)
    assert max(view.each("#graph .edge", "e.getBoundingClientRect().right")) <= picture
    view.open("thread=tall")
    view.page.evaluate("() => scrollTo(0, 0)")
    steps = offsets_of(site.log, "tall", "step_planned")
    assert set(view.sweep("tall", steps, "() => scrollY")) == {0}
    assert view.each("#graph", "e.scrollTop") > [0]


@check
def the_state_is_exact(viewer, site):
    assert_states_match(viewer(site.page, "thread=left"), site.log, "right")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_chromium(viewer, site, check):
    check(partial(viewer, reuse=True), site)


def test_firefox(firefox_viewer, site):
    """One test, so that one Firefox is started however the tests are spread over processes."""
    for check in CHECKS:
        check(partial(firefox_viewer, reuse=True), site)


def test_a_replay_shows_every_divergence(viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code = "from tests.viewer.scenes import chat_graph\ngraph = chat_graph('Be kind.').compile()"
    (tmp_path / "kind_agent.py").write_text(code)
    with EventLog("a.db") as log:
        scenes.chat(log, turns=1)
        log.export("chat", "b.jsonl")
        called = find(log, "chat", "effect_started")
    words = ["kind_agent:graph", "a.db", "b.jsonl", "--html", "page.html"]
    assert CliRunner().invoke(replay, words).exit_code == 1
    view = viewer((tmp_path / "page.html").read_text("utf-8"))
    assert sorted(view.texts(".thread:has(.pill.bad) b")) == ["chat", "chat (b.jsonl)"]
    view.page.click(".thread:has-text('b.jsonl')")
    assert (view.offset, "Be kind." in view.text("#divergence .added")) == (called, True)
    assert "b.jsonl" in view.text("#command")
    assert view.texts("#divergence > p > .link") == ["1 divergence elsewhere"]


def test_a_kind_of_event_with_no_words_of_its_own_shows_its_fields(viewer, log, monkeypatch):
    scenes.approval(log)
    edit = find(log, "edited", "state_edited")
    known = [kind for kind in entries._DESCRIBED if kind.kind != "state_edited"]
    monkeypatch.setattr(entries, "_DESCRIBED", known)
    data = document(log)
    next(each for each in data["events"] if each["kind"] == "state_edited")["kind"] = "new_thing"
    view = viewer(page_of([data]), f"thread=edited&at={edit}&q=exchange")
    assert (view.text("#event h2"), view.text("#event .actor")) == ("New thing", "ops")
    assert "updates" in view.texts("#event .label")[-1]
    assert edit in view.offsets("#timeline .line")
    assert_states_match(view, log, "edited")


def test_search_agrees_with_the_values_through_random_deltas(viewer, log):
    draw = Random(2)
    words = ["alpha", "beta", "gamma", None, 1042]
    values, value = [], {"text": "filler " * 40, "list": ["filler " * 9] * 4, "one": 0}
    for _ in range(60):
        text, items, word = value["text"], value["list"], draw.choice(words)
        at = draw.randrange(len(text))
        value = value | draw.choice(
            [
                {"text": text[:at] + str(word) + text[at + 3 :]},
                {"list": [*items, word]},
                {"list": items[:4], "text": "filler " * 40},
                {"one": word},
            ]
        )
        values.append(value)
    scenes.series(log, values)
    view = viewer(render(log), "thread=series&tab=events&kind=run_started")
    for word in "alpha", "gamma", "null", "1042":
        view.page.fill("#search", word)
        expected = sum(word in json.dumps(each) for each in values)
        assert 0 < expected < len(values)
        assert view.text("#matches") == f"{expected} matches"


def test_a_failure_inside_a_subgraph_is_traced_and_a_retried_one_is_not_final(viewer, log):
    errors = iter([ConnectionError("busy"), ValueError("broken")])

    def work(state):
        raise next(errors)

    inner = StateGraph(scenes.Notes).add_node(work).add_edge(START, "work").compile()
    retry = RetryPolicy(initial_interval=0.001, jitter=False)
    builder = StateGraph(scenes.Notes).add_node("outer", inner, retry_policy=retry)
    with pytest.raises(ValueError, match="broken"):
        builder.add_edge(START, "outer").compile(log).invoke({"topic": ""}, scenes.config("t"))
    view = viewer(render(log), "thread=t&tab=events&kind=Failures")
    assert set(view.texts("#timeline .warn .detail")) == {"ConnectionError: busy"}
    assert set(view.texts("#timeline .bad .detail")) == {"ValueError: broken"}
    assert view.texts("#event .entry > .link") == ["outer \u203a work", "outer"]
