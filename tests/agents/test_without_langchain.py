import subprocess
import sys

PROGRAM = """
import sys
sys.modules["langchain_core"] = None  # as if it were not installed

import eventpregel as ep

builder = ep.StateGraph(ep.MessagesState)
builder.add_node("reply", lambda state: {"messages": [*state["messages"], ("ai", "hello")]})
log = ep.EventLog()
app = builder.add_edge(ep.START, "reply").compile(checkpointer=log, store=ep.InMemoryStore())
config = {"configurable": {"thread_id": "t"}}

[(streamed, about)] = app.stream({"messages": "hi"}, config, stream_mode="messages")
asked, reply = log.state("t")["messages"]
assert asked == {"role": "user", "content": "hi", "id": asked["id"]}
assert streamed == reply == {"role": "assistant", "content": "hello", "id": reply["id"]}
assert about["langgraph_node"] == "reply"

edits = [{"role": "remove", "id": asked["id"]}, {**reply, "content": "edited"}]
app.update_state(config, {"messages": edits})
assert log.state("t")["messages"] == edits[1:]
assert app.replay(log, "t").ok

try:
    ep.ToolNode
except ImportError as error:
    print(error)
"""


def test_messages_are_plain_dicts_and_tools_say_what_to_install():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "eventpregel[langchain]" in done.stdout
