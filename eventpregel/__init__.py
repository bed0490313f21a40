"""Agent graphs on an append-only event log.

Everything public is imported from here. The subpackages are private, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eventpregel.codec import StoredError, StoredObject, register_type
from eventpregel.core.channels import (
    AnyValue,
    BaseChannel,
    BinaryOperatorAggregate,
    EphemeralValue,
    LastValue,
    NamedBarrierValue,
    Topic,
    UntrackedValue,
)
from eventpregel.core.commands import (
    END,
    MISSING,
    START,
    Command,
    Interrupt,
    Overwrite,
    Send,
    StateUpdate,
)
from eventpregel.core.errors import (
    CorruptLogError,
    DrainingError,
    EmptyChannelError,
    EmptyInputError,
    EncryptionKeyError,
    EventPregelError,
    GraphChangedError,
    GraphRecursionError,
    GraphWarning,
    InvalidUpdateError,
    LiveCallError,
    LogBusyError,
    LogError,
    NodeTimeoutError,
    QuestionChangedError,
    QueueFullError,
    RunRefusedError,
    StoredTypeError,
    ThreadBusyError,
    TraceExportError,
    UnknownInterruptError,
    UnknownOffsetError,
    UnknownRunError,
    UnknownThreadError,
    UnstorableValueError,
)
from eventpregel.graph.arguments import NOT_IMPORTABLE as _NOT_IMPORTABLE
from eventpregel.graph.builder import (
    CompiledStateGraph,
    ContextT,
    InputT,
    OutputT,
    StateGraph,
    StateT,
)
from eventpregel.graph.calls import GraphOutput
from eventpregel.graph.compiled import Checkpointer, CompiledGraph
from eventpregel.graph.messages import REMOVE_ALL_MESSAGES, MessagesState, add_messages
from eventpregel.graph.schemas import IsLastStep, RemainingSteps
from eventpregel.log.encryption.keys import KeyService, generate_key
from eventpregel.log.event import Event
from eventpregel.log.eventlog import EventLog
from eventpregel.runtime.calls.cache import InMemoryCache
from eventpregel.runtime.calls.effects import effect, idempotency_key
from eventpregel.runtime.calls.interrupts import interrupt
from eventpregel.runtime.control_flow import GraphBubbleUp, GraphInterrupt, ParentCommand
from eventpregel.runtime.policies import CachePolicy, RetryPolicy, TimeoutPolicy
from eventpregel.runtime.recording.forks import WhatIf
from eventpregel.runtime.state.injection import (
    ExecutionInfo,
    NodeError,
    Runtime,
    StreamWriter,
    get_config,
    get_runtime,
    get_store,
    get_stream_writer,
)
from eventpregel.runtime.state.options import Durability
from eventpregel.runtime.state.streams import StreamMode
from eventpregel.runtime.views.messages import TAG_NOSTREAM
from eventpregel.runtime.views.snapshots import PregelTask, StateSnapshot

if TYPE_CHECKING:
    from eventpregel.audit import Explanation, StateDiff, ThreadStatus, diff, status, why
    from eventpregel.audit.causes import UnknownKeyError
    from eventpregel.graph.functional import entrypoint
    from eventpregel.graph.pregel import NodeBuilder, Pregel
    from eventpregel.graph.recovery import Recovery
    from eventpregel.graph.typing_names import (
        All,
        CheckpointPayload,
        CheckpointStreamPart,
        CheckpointTask,
        CustomStreamPart,
        DebugPayload,
        DebugStreamPart,
        EventsStreamPart,
        MessagesStreamPart,
        StreamPart,
        TaskPayload,
        TaskResultPayload,
        TasksStreamPart,
        ToolsStreamPart,
        UpdatesStreamPart,
        ValuesStreamPart,
    )
    from eventpregel.integrations.http import record_client

    # These need an extra, so they stay out of __all__, which `import *` would load.
    from eventpregel.integrations.langchain.models import record_model as record_model
    from eventpregel.integrations.langchain.tools import InjectedState as InjectedState
    from eventpregel.integrations.langchain.tools import InjectedStore as InjectedStore
    from eventpregel.integrations.langchain.tools import ToolCallRequest as ToolCallRequest
    from eventpregel.integrations.langchain.tools import ToolInvocationError as ToolInvocationError
    from eventpregel.integrations.langchain.tools import ToolNode as ToolNode
    from eventpregel.integrations.langchain.tools import ToolRuntime as ToolRuntime
    from eventpregel.integrations.langchain.tools import tools_condition as tools_condition
    from eventpregel.integrations.langgraph.adoption import adopt as adopt
    from eventpregel.integrations.langgraph_import import ImportReport, import_langgraph
    from eventpregel.integrations.ray import RayExecutor as RayExecutor
    from eventpregel.log.admin.retention.archiving import ArchiveReport
    from eventpregel.log.admin.verification.proof import verify_proof
    from eventpregel.log.admin.verification.report import Verification
    from eventpregel.log.admin.verification.signing import (
        generate_signing_key as generate_signing_key,
    )
    from eventpregel.log.stores import (
        BaseStore,
        InMemoryStore,
        InvalidNamespaceError,
        Item,
        LogStore,
    )
    from eventpregel.migration import MigrationReport, check, migrate
    from eventpregel.recordings.differences import RecordingDiff, diff_recordings
    from eventpregel.recordings.suite import ReplaySummary, replay_all
    from eventpregel.recordings.transcripts import transcript
    from eventpregel.replay.report import Divergence, ReplayReport
    from eventpregel.runs import RunHandle, RunResult, Runs
    from eventpregel.runtime.calls.builtins import now, random, uuid4
    from eventpregel.runtime.calls.tasks import task
    from eventpregel.server import Caller as Caller
    from eventpregel.server import create_app as create_app
    from eventpregel.tracing.sending import send_traces
    from eventpregel.whatif.bulk import what_if
    from eventpregel.whatif.report import ThreadOutcome, WhatIfReport
    from eventpregel.whatif.updating import UpdateError, update_recording

# Loaded on first use: they are slow to import, or need an optional extra.
_LAZY = {
    "entrypoint": "graph.functional",
    "Recovery": "graph.recovery",
    "task": "runtime.calls.tasks",
    **dict.fromkeys(("now", "random", "uuid4"), "runtime.calls.builtins"),
    **dict.fromkeys(("Pregel", "NodeBuilder"), "graph.pregel"),
    **dict.fromkeys(("Divergence", "ReplayReport"), "replay.report"),
    "Verification": "log.admin.verification.report",
    "ArchiveReport": "log.admin.retention.archiving",
    "verify_proof": "log.admin.verification.proof",
    "generate_signing_key": "log.admin.verification.signing",
    **dict.fromkeys(("why", "diff", "status", "Explanation", "StateDiff", "ThreadStatus"), "audit"),
    "UnknownKeyError": "audit.causes",
    **dict.fromkeys(("replay_all", "ReplaySummary"), "recordings.suite"),
    "what_if": "whatif.bulk",
    **dict.fromkeys(("ThreadOutcome", "WhatIfReport"), "whatif.report"),
    **dict.fromkeys(("update_recording", "UpdateError"), "whatif.updating"),
    **dict.fromkeys(("diff_recordings", "RecordingDiff"), "recordings.differences"),
    "transcript": "recordings.transcripts",
    "send_traces": "tracing.sending",
    **dict.fromkeys(
        (
            "All",
            "CheckpointPayload",
            "CheckpointStreamPart",
            "CheckpointTask",
            "CustomStreamPart",
            "DebugPayload",
            "DebugStreamPart",
            "EventsStreamPart",
            "MessagesStreamPart",
            "StreamPart",
            "TaskPayload",
            "TaskResultPayload",
            "TasksStreamPart",
            "ToolsStreamPart",
            "UpdatesStreamPart",
            "ValuesStreamPart",
        ),
        "graph.typing_names",
    ),
    **dict.fromkeys(("check", "migrate", "MigrationReport"), "migration"),
    "BaseStore": "log.stores",
    "InMemoryStore": "log.stores",
    "InvalidNamespaceError": "log.stores",
    "Item": "log.stores",
    "LogStore": "log.stores",
    "InjectedState": "integrations.langchain.tools",
    "InjectedStore": "integrations.langchain.tools",
    "ToolCallRequest": "integrations.langchain.tools",
    "ToolInvocationError": "integrations.langchain.tools",
    "ToolNode": "integrations.langchain.tools",
    "ToolRuntime": "integrations.langchain.tools",
    "tools_condition": "integrations.langchain.tools",
    "adopt": "integrations.langgraph.adoption",
    "record_model": "integrations.langchain.models",
    "record_client": "integrations.http",
    "import_langgraph": "integrations.langgraph_import",
    "ImportReport": "integrations.langgraph_import",
    "RayExecutor": "integrations.ray",
    **dict.fromkeys(("Runs", "RunHandle", "RunResult"), "runs"),
    **dict.fromkeys(("create_app", "Caller"), "server"),
}

__all__ = [
    "END",
    "MISSING",
    "REMOVE_ALL_MESSAGES",
    "START",
    "TAG_NOSTREAM",
    "All",
    "AnyValue",
    "ArchiveReport",
    "BaseChannel",
    "BaseStore",
    "BinaryOperatorAggregate",
    "CachePolicy",
    "CheckpointPayload",
    "CheckpointStreamPart",
    "CheckpointTask",
    "Checkpointer",
    "Command",
    "CompiledGraph",
    "CompiledStateGraph",
    "ContextT",
    "CorruptLogError",
    "CustomStreamPart",
    "DebugPayload",
    "DebugStreamPart",
    "Divergence",
    "DrainingError",
    "Durability",
    "EmptyChannelError",
    "EmptyInputError",
    "EncryptionKeyError",
    "EphemeralValue",
    "Event",
    "EventLog",
    "EventPregelError",
    "EventsStreamPart",
    "ExecutionInfo",
    "Explanation",
    "GraphBubbleUp",
    "GraphChangedError",
    "GraphInterrupt",
    "GraphOutput",
    "GraphRecursionError",
    "GraphWarning",
    "ImportReport",
    "InMemoryCache",
    "InMemoryStore",
    "InputT",
    "Interrupt",
    "InvalidNamespaceError",
    "InvalidUpdateError",
    "IsLastStep",
    "Item",
    "KeyService",
    "LastValue",
    "LiveCallError",
    "LogBusyError",
    "LogError",
    "LogStore",
    "MessagesState",
    "MessagesStreamPart",
    "MigrationReport",
    "NamedBarrierValue",
    "NodeBuilder",
    "NodeError",
    "NodeTimeoutError",
    "OutputT",
    "Overwrite",
    "ParentCommand",
    "Pregel",
    "PregelTask",
    "QuestionChangedError",
    "QueueFullError",
    "RecordingDiff",
    "Recovery",
    "RemainingSteps",
    "ReplayReport",
    "ReplaySummary",
    "RetryPolicy",
    "RunHandle",
    "RunRefusedError",
    "RunResult",
    "Runs",
    "Runtime",
    "Send",
    "StateDiff",
    "StateGraph",
    "StateSnapshot",
    "StateT",
    "StateUpdate",
    "StoredError",
    "StoredObject",
    "StoredTypeError",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "TaskPayload",
    "TaskResultPayload",
    "TasksStreamPart",
    "ThreadBusyError",
    "ThreadOutcome",
    "ThreadStatus",
    "TimeoutPolicy",
    "ToolsStreamPart",
    "Topic",
    "TraceExportError",
    "UnknownInterruptError",
    "UnknownKeyError",
    "UnknownOffsetError",
    "UnknownRunError",
    "UnknownThreadError",
    "UnstorableValueError",
    "UntrackedValue",
    "UpdateError",
    "UpdatesStreamPart",
    "ValuesStreamPart",
    "Verification",
    "WhatIf",
    "WhatIfReport",
    "add_messages",
    "check",
    "diff",
    "diff_recordings",
    "effect",
    "entrypoint",
    "generate_key",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "idempotency_key",
    "import_langgraph",
    "interrupt",
    "migrate",
    "now",
    "random",
    "record_client",
    "register_type",
    "replay_all",
    "send_traces",
    "status",
    "task",
    "transcript",
    "update_recording",
    "uuid4",
    "verify_proof",
    "what_if",
    "why",
]


def __getattr__(name: str) -> Any:
    if name in _NOT_IMPORTABLE:
        # `from eventpregel import ...` would throw the text of an AttributeError away.
        raise ImportError(f"eventpregel has no {name}. {_NOT_IMPORTABLE[name]}")
    if name not in _LAZY:
        raise AttributeError(f"module 'eventpregel' has no attribute {name!r}")
    found = globals()[name] = getattr(import_module(f"eventpregel.{_LAZY[name]}"), name)
    return found
