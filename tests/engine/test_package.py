"""The public surface, and what the core does without its optional packages."""

import subprocess
import sys

import eventpregel

PUBLIC = """
AnyValue BaseChannel BaseStore BinaryOperatorAggregate CachePolicy Command CompiledGraph
CompiledStateGraph CorruptLogError Divergence Durability END EmptyChannelError EmptyInputError
EphemeralValue Event EventLog EventPregelError Explanation GraphBubbleUp GraphChangedError
GraphInterrupt GraphOutput GraphRecursionError GraphWarning ImportReport InMemoryCache InMemoryStore
Interrupt InvalidNamespaceError InvalidUpdateError IsLastStep Item LastValue LiveCallError
LogBusyError LogError LogStore MISSING MessagesState NamedBarrierValue NodeBuilder NodeError
NodeTimeoutError Overwrite ParentCommand Pregel PregelTask QuestionChangedError REMOVE_ALL_MESSAGES
Recovery RemainingSteps ReplayReport RetryPolicy Runtime START Send StateDiff StateGraph
StateSnapshot StateUpdate StoredError StoredObject StoredTypeError StreamMode StreamWriter
ThreadBusyError ThreadStatus TimeoutPolicy Topic UnknownInterruptError UnknownKeyError
UnknownOffsetError UnknownThreadError UnstorableValueError UntrackedValue Verification WhatIf
add_messages diff effect entrypoint get_config get_runtime get_store get_stream_writer
idempotency_key import_langgraph interrupt now random record_client register_type status task uuid4
why EncryptionKeyError KeyService generate_key
MigrationReport check migrate
All CheckpointPayload CheckpointStreamPart CheckpointTask Checkpointer ContextT CustomStreamPart
DebugPayload DebugStreamPart EventsStreamPart ExecutionInfo InputT MessagesStreamPart OutputT StateT
StreamPart TAG_NOSTREAM TaskPayload TaskResultPayload TasksStreamPart ToolsStreamPart
UpdatesStreamPart ValuesStreamPart
Runs RunHandle RunResult DrainingError QueueFullError RunRefusedError UnknownRunError
ArchiveReport verify_proof
what_if WhatIfReport ThreadOutcome update_recording UpdateError
replay_all ReplaySummary transcript diff_recordings RecordingDiff send_traces TraceExportError
"""

PLAIN_RUN = """
import sys
from typing import TypedDict
from eventpregel import START, StateGraph

class State(TypedDict):
    count: int

builder = StateGraph(State).add_node("a", lambda state: {"count": 1}).add_node("b", lambda _: None)
assert builder.add_edge(START, "a").add_edge(START, "b").compile().invoke({}) == {"count": 1}
print(*{name.partition(".")[0] for name in sys.modules})
"""

PLAIN_MESSAGES = """
import sys
sys.modules["langchain_core"] = None  # as if it were not installed
from eventpregel import *

def reply(state):
    return {"messages": [("ai", "hello"), {"role": "user", "content": "hi!", "id": "1"}]}

builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
app, config = builder.compile(EventLog()), {"configurable": {"thread_id": "t"}}
given = [{"role": "user", "content": "hi", "id": "1"}, "anyone?"]
messages = app.invoke({"messages": given}, config)["messages"]
assert len({message["id"] for message in messages}) == 3
assert app.get_state(config).values["messages"] == messages

def show(messages):
    print(*(f"{message['role']}:{message['content']}" for message in messages))

show(messages)
show(add_messages(messages, {"role": "remove", "id": "1"}))
show(add_messages(messages, [{"role": "remove", "id": REMOVE_ALL_MESSAGES}, "anew"]))
"""


def printed(program):
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_public_names_change_only_on_purpose():
    assert sorted(eventpregel.__all__) == sorted(PUBLIC.split())


def test_a_run_without_a_log_imports_nothing_heavy():
    heavy = {"asyncio", "click", "langchain_core", "langgraph", "numpy", "pydantic", "sqlite_utils"}
    loaded = set(printed(PLAIN_RUN).split())
    assert "eventpregel" in loaded
    assert loaded & heavy == set()


def test_without_langchain_messages_are_plain_dicts_and_every_name_imports():
    assert printed(PLAIN_MESSAGES).splitlines() == [
        "user:hi! user:anyone? assistant:hello",
        "user:anyone? assistant:hello",
        "user:anew",
    ]
