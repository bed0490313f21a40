"""The page as a reviewer uses it."""

import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlencode

import pytest

from eventpregel import END, START, Command, EventLog, StateGraph, interrupt
from eventpregel.viewer import document, render
from eventpregel.viewer import page as viewer_page
from tests.viewer import scenes
from tests.viewer.browser import find, offsets_of


def test_moving_by_key_click_slider_and_address(viewer, full_log, full_page):
    view = viewer(full_page, "thread=chat&at=5")
    page = view.page
    barriers = offsets_of(full_log, "chat", "versions_bumped")
    head = offsets_of(full_log, "chat")[-1]
    for key, offset in [
        *(("ArrowRight", 6), ("ArrowLeft", 5), ("End", head), ("ArrowRight", head)),
        *(("Shift+ArrowLeft", barriers[-1]), ("Home", 0), ("Shift+ArrowRight", barriers[0])),
    ]:
        page.keyboard.press(key)
        assert view.offset == offset, key
    page.click('#timeline [data-offset="7"]')
    assert view.offsets("#timeline [aria-current]") == [view.offset] == [7]
    page.locator("#slider").fill("20")
    page.wait_for_url("**#thread=chat&at=20")
    page.keyboard.press("ArrowRight")  # On the slider, which must not move twice.
    assert view.offset == 21
    page.evaluate("location.hash = 'thread=failures&at=3'")
    page.wait_for_selector('#timeline [data-offset="3"][aria-current]')
    assert page.input_value("#thread") == "failures"


@pytest.mark.parametrize(
    ("tab_id", "threads"),
    [("#as-steps", "nested fan-out failures order declined"), ("#as-events", "chat")],
)
def test_every_event_has_one_place_in_the_timeline_and_is_scrolled_to(
    viewer, full_log, full_page, tab_id, threads
):
    read = """() => [...document.querySelectorAll("#timeline [aria-current]")].map((line) => {
      const [box, pane] = [line, line.closest("#timeline")].map((e) => e.getBoundingClientRect());
      return box.top >= pane.top && box.bottom <= pane.bottom && Number(line.dataset.offset);
    })"""
    view = viewer(full_page, "thread=chat")
    view.page.click(tab_id)
    for thread in threads.split():
        offsets = offsets_of(full_log, thread)
        assert view.sweep(thread, offsets, read) == [[offset] for offset in offsets], thread


def test_a_subgraph_is_declared_before_it_runs(viewer, full_log, full_page):
    view = viewer(full_page, "thread=steering&at=12")
    declared = offsets_of(full_log, "steering", "graph_declared")[1]
    shown = view.offsets("#timeline .line")
    assert shown[shown.index(declared) + 1] == declared + 1


def test_the_graph_lights_the_active_nodes(viewer, full_log, full_page):
    view = viewer(full_page, "thread=chat")

    def active(thread, kind, **fields):
        view.sweep(thread, [find(full_log, thread, kind, **fields)], "() => 0")
        return view.active()

    assert active("chat", "effect_started") == {"agent": "running"}
    assert active("chat", "task_wrote", node="tools") == {"tools": "done"}
    assert len(view.texts(".edge.taken")) == 1
    assert view.text(".edge.taken") == "use a tool"
    assert active("failures", "task_failed") == {"pay": "retrying"}
    assert active("failures", "writes_rejected") == {"left": "failed", "right": "failed"}
    assert active("fan-out", "step_planned", step=2) == {"index": "running", "read": "running"}
    assert view.text('[data-node="read"] .badge') == "0/9"
    assert active("steering", "interrupt_raised")["reset"] == "waiting"
    waiting = active("nested", "run_ended", ns="")
    assert {waiting[n] for n in ("review", "review:check", "review:check:sign")} == {"waiting"}


def test_parallel_tasks_are_side_by_side_with_their_inputs_and_durations(viewer, full_page):
    view = viewer(full_page, "thread=fan-out&at=9")
    view.page.set_viewport_size({"width": 1280, "height": 1200})
    view.page.wait_for_selector(".head:has-text('page: 8')")
    assert view.texts(".metered .sent") == [f"page: {n}" for n in range(9)]
    first, second = (view.page.locator(".metered").nth(n).bounding_box() for n in (0, 1))
    assert first["y"] == second["y"]
    assert first["x"] + first["width"] <= second["x"]
    assert all(text.endswith("s") for text in view.texts(".metered .time"))


def test_what_just_changed_is_marked(viewer, full_log, full_page):
    view = viewer(full_page, "thread=edited")
    assert view.texts("#state .changed .key") == ["topic"]
    assert (view.texts("#state del"), view.texts("#state .new")) == (["“refund”"], ["exchange"])
    view.page.select_option("#thread", "chat")
    assert view.texts("#state .new .said") == ["It is 4 °C and raining."]
    assert view.texts("#state .call")[-1] == 'weather({"city": "Oslo"})'


def test_only_the_edited_part_of_a_long_text_is_marked(viewer, log):
    scenes.series(log, [f"{'word ' * 400}pay {sign} now" for sign in ("😀 10", "😁 90")])
    view = viewer(render(log), f"at={offsets_of(log, 'series', 'versions_bumped')[-2]}")
    assert (view.texts("#state del"), view.texts("#state .new")) == (["😀 1"], ["😁 9"])


def test_langchain_messages_read_as_a_conversation(viewer, log):
    pytest.importorskip("langchain_core")
    scenes.langchain_chat(log)
    view = viewer(render(log))
    assert view.texts("#state .user .said") == ["Weather?"]
    assert view.texts("#state .assistant :is(.said, .call)") == [
        "Let me look.",
        "weather(city: “Oslo”)",
    ]


def test_search_and_filters(viewer, full_log, full_page):
    view = viewer(full_page, "thread=failures&at=0")
    page, events = view.page, list(full_log.events("failures"))

    def listed():
        return view.offsets("#timeline .line")

    page.keyboard.press("/")
    page.keyboard.type("GATEWAY timed")
    errors = [e.offset for e in events if "gateway" in str(e.fields.get("error"))]
    assert listed() == errors
    assert len(errors) == 4
    for key in "Enter", "Escape", "n", "n", "p":
        page.keyboard.press(key)
    assert view.offset == errors[1]
    page.select_option("#kind", "task_failed")
    assert listed() == errors[1::2]
    page.click("#clear")
    page.select_option("#actor", "ops")
    assert listed() == [e.offset for e in events if e.actor == "ops"] != []
    page.click("#clear")
    page.click('[data-node="notify"]')
    assert listed() == [e.offset for e in events if e.node == "notify"] != []
    page.fill("#search", "(no such [text")
    assert listed() == []


def test_branches_form_a_tree_and_any_two_compare(viewer, full_log, full_page):
    view = viewer(full_page, "thread=order&at=0")
    page = view.page
    cut = find(full_log, "order", "run_ended")
    names = [text.split(" @")[0] for text in view.texts("#branches .name")]
    assert names == ["order", "order (2)", "declined", "edited"]
    page.get_by_label("Compare with declined").click()
    assert view.text("#parting") == f"They part after order @{cut}"
    assert view.offsets(".side:first-child .line")[0] == cut + 1
    assert view.texts(".side .ask .actor") == ["manager", "auditor"]
    assert view.texts(".differs .new") == ["acted on yes", "acted on no", "yes", "no"]
    page.wait_for_url("**with=declined*")
    page.reload()
    page.click('.side:last-child [data-offset="0"]')
    assert view.texts(".differs .entry:last-child")[-1] == "verdictno value"
    page.get_by_label("Right branch").select_option(label="chat")
    assert view.text("#parting") == "They share no event."
    page.keyboard.press("Escape")
    assert page.is_visible("#timeline")


def test_the_fork_command_can_be_copied(viewer, log):
    thread = "it's $(a) thread"
    scenes.series(log, [1], thread)
    view = viewer(render(log, source="my logs/a.db"), "at=3")
    view.page.click("#copy")
    view.page.wait_for_selector("#copy:text('Copied')")
    assert shlex.split(view.page.evaluate("navigator.clipboard.readText()")) == [
        *("eventpregel", "fork", "my logs/a.db", thread),
        *("--at", "3", "--into", f"{thread}-at-3"),
    ]


@pytest.mark.parametrize("source", ["agent.db", "run.jsonl"])
def test_the_fork_command_works(viewer, tmp_path, source):
    with EventLog(tmp_path / "agent.db") as log:
        scenes.series(log, [1, 2], "-t")
        log.export("-t", tmp_path / "run.jsonl")
        commands = viewer(render(log, source=source), "at=6").text("#command").split(" && ")
    for command in commands:
        subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, check=True)
    with EventLog(tmp_path / source.replace("run.jsonl", "forks.db")) as log:
        assert log.state("-t-at-6")["verdict"] == 1


def test_a_graph_too_dense_to_lay_out_still_shows_its_nodes(viewer, log):
    names = [f"n{number}" for number in range(20)]
    builder = StateGraph(scenes.Notes).add_edge(START, "n0")
    for name in names:
        builder.add_node(name, scenes.note(name))
        builder.add_conditional_edges(name, lambda state: END, [*names, END])
    builder.compile(checkpointer=log).invoke({"topic": ""}, scenes.config("t"))
    view = viewer(render(log))
    assert (len(view.texts(".node")), view.active()) == (20, {"n0": "done"})


def test_the_fork_command_defuses_dashes_and_control_characters(viewer, log):
    scenes.series(log, [1], "-a\x1b'")
    assert viewer(render(log), "at=3").text("#command") == (
        r"eventpregel fork --at 3 --into=$'-a\x1b\x27-at-3' -- LOG $'-a\x1b\x27'"
    )


def test_text_from_the_log_stays_text(viewer, log):
    markup = "</script><img src=x onerror=alert(1)><a href=x>$data<!--"

    def node(state):
        interrupt(markup)
        raise ValueError(markup)

    builder = StateGraph(scenes.Notes).add_node(markup, node).add_edge(START, markup)
    app = builder.compile(checkpointer=log)
    config = scenes.config(markup, markup)
    app.invoke(
        {"verdict": {markup: markup}, "notes": [{"role": "user", "content": markup}]}, config
    )
    with pytest.raises(ValueError, match="script"):
        app.invoke(Command(resume=markup), config)
    view = viewer(render(log, source=markup), urlencode({"thread": markup}))
    read = "() => document.querySelectorAll('img, a, script').length"
    assert set(view.sweep(markup, offsets_of(log, markup), read)) == {3}
    for selector in "#source", "#thread option", "#state .said", "#state .name", ".actor":
        assert view.text(selector) == markup
    assert view.page.title().startswith(markup)
    view.page.click("#home")
    assert (view.text(".thread b"), view.text(".thread .note")) == (markup, f"ValueError: {markup}")
    assert view.page.evaluate(read) == 4  # with the row's own link


def test_names_that_javascript_objects_already_have(viewer, log):
    builder = StateGraph(scenes.Notes).add_edge(START, "constructor")
    for name in "constructor", "__proto__":
        builder.add_node(name, scenes.note(name))
    app = builder.add_edge("constructor", "__proto__").compile(checkpointer=log)
    app.invoke({"topic": ""}, scenes.config("__proto__"))
    view = viewer(render(log), f"at={find(log, '__proto__', 'task_wrote', node='__proto__')}")
    assert view.active() == {"__proto__": "done"}


def test_a_damaged_log_shows_the_verdict_and_what_is_sound(viewer, tmp_path):
    path = tmp_path / "log.db"
    with EventLog(path) as log:
        scenes.approval(log)
        assert viewer(render(log)).text("#verdict") == "✓ Chain verified"
    with closing(sqlite3.connect(path)) as database, database:
        triggers = database.execute("select name from sqlite_master where type = 'trigger'")
        for (name,) in triggers.fetchall():
            database.execute(f"drop trigger {name}")
        database.execute("update events set at = 'x' where thread = 'order' and offset = 7")
    with EventLog(path, readonly=True) as log:
        view = viewer(render(log, "order"))
    view.page.click("#verdict")
    assert view.text("#verdict").startswith("✕ Chain broken")
    assert "offset 7 of thread 'order'" in view.page.inner_text("#verification")
    assert "offset 7" in view.page.inner_text("#fault")
    assert (view.offset, view.text("#status")) == (6, "damaged")


def test_a_divergence_opens_at_its_offset_with_its_diff(viewer, log):
    scenes.chat(log)
    found = scenes.chat_graph("Be <b>thorough</b>.").compile().replay(log, "chat").divergence
    view = viewer(viewer_page([document(log, divergences=[found])]))
    assert view.offsets("#timeline .line:has(.pill.bad)") == [view.offset] == [found.offset]
    assert "Be brief." in view.text("#divergence .removed")
    assert "Be <b>thorough</b>." in view.text("#divergence .added")


def test_an_empty_log_says_so(viewer, log):
    assert viewer(render(log)).text("#notice") == "This log has no events."


def test_light_and_dark(viewer, full_page):
    page = viewer(full_page).page

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    assert not is_dark()


@pytest.mark.parametrize("width", [1024, 600])
def test_nothing_spills_sideways(viewer, full_page, width):
    page = viewer(full_page, "thread=nested").page
    page.set_viewport_size({"width": width, "height": 700})
    spill = "found => found.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.id)"
    assert page.locator("html, .pane, #timeline, #inspector").evaluate_all(spill) == []


def test_the_keyboard_alone_reaches_a_why_chain(viewer, full_page):
    view = viewer(full_page, "thread=declined")
    page = view.page
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.matches('.key')"):
            break
    for key in "Enter", "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    assert view.offset == view.offsets("#why .writer > .line")[0]
    page.keyboard.press("Escape")
    assert page.is_hidden("#why")


def test_a_wide_step_and_a_long_value_build_only_what_is_in_sight(viewer, log):
    scenes.fan_out(log, width=400)
    view = viewer(render(log), "at=200")
    assert len(view.texts(".card")) < 100
    view.page.keyboard.press("End")
    assert len(view.texts("#state .item")) < 30
    assert view.texts("#state .more") == ["397 earlier"]


def test_an_experiment_is_marked(viewer, full_page):
    assert viewer(full_page, "thread=declined&at=0").page.is_visible("#experiment")
    assert not viewer(full_page, "thread=order&at=0").page.is_visible("#experiment")
