"""Names for annotating a program: its arguments, and the chunks of `stream(version="v2")`."""

from typing import Any, Generic, Literal, TypeAlias

from typing_extensions import TypedDict, TypeVar

from eventpregel.core.commands import Interrupt
from eventpregel.log.event import Event

StateT = TypeVar("StateT", default=Any)
OutputT = TypeVar("OutputT", default=Any)

All: TypeAlias = Literal["*"]


class TaskPayload(TypedDict):
    """A task has started."""

    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]


class TaskResultPayload(TypedDict):
    """A task has ended."""

    id: str
    name: str
    error: BaseException | None
    result: dict[str, Any]
    interrupts: list[dict[str, Any]]


class CheckpointTask(TypedDict):
    """A task that follows a checkpoint."""

    id: str
    name: str
    interrupts: tuple[dict[str, Any], ...]
    state: dict[str, Any] | None


class CheckpointPayload(TypedDict, Generic[StateT]):
    """A checkpoint has been made."""

    config: dict[str, Any]
    parent_config: dict[str, Any] | None
    metadata: dict[str, Any]
    values: StateT
    next: list[str]
    tasks: list[CheckpointTask]


class DebugPayload(TypedDict, Generic[StateT]):
    """Any of the other payloads, with its step and time."""

    type: Literal["checkpoint", "task", "task_result"]
    step: int
    timestamp: str
    payload: CheckpointPayload[StateT] | TaskPayload | TaskResultPayload


class _Part(TypedDict):
    ns: tuple[str, ...]


class ValuesStreamPart(_Part, Generic[OutputT]):
    type: Literal["values"]
    data: OutputT
    interrupts: tuple[Interrupt, ...]


class UpdatesStreamPart(_Part):
    type: Literal["updates"]
    data: dict[str, Any]


class MessagesStreamPart(_Part):
    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class CustomStreamPart(_Part):
    type: Literal["custom"]
    data: Any


class CheckpointStreamPart(_Part, Generic[StateT]):
    type: Literal["checkpoints"]
    data: CheckpointPayload[StateT]


class TasksStreamPart(_Part):
    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class DebugStreamPart(_Part, Generic[StateT]):
    type: Literal["debug"]
    data: DebugPayload[StateT]


class ToolsStreamPart(_Part):
    type: Literal["tools"]
    data: dict[str, Any]


class EventsStreamPart(_Part):
    type: Literal["events"]
    data: Event


StreamPart: TypeAlias = (
    CheckpointStreamPart[StateT]
    | DebugStreamPart[StateT]
    | ValuesStreamPart[OutputT]
    | UpdatesStreamPart
    | MessagesStreamPart
    | CustomStreamPart
    | TasksStreamPart
    | ToolsStreamPart
    | EventsStreamPart
)
