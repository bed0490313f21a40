"""What the endpoints take. A field or a value that is not listed here is refused by name."""

import json
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException

from eventpregel.core import commands
from eventpregel.runs.accepting import IfBusy

DEEPEST: Final = 64


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


Object = dict[str, Any]
Limit = Annotated[int, Field(ge=0, le=1000)]
Offset = Annotated[int, Field(ge=0, le=10**9)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Mode = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tools",
    "tasks",
    "checkpoints",
    "debug",
    "events",
]
Modes = Annotated[list[Mode], BeforeValidator(_as_list)]
ThreadStatus = Literal["idle", "busy", "interrupted", "error"]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


B = TypeVar("B", bound=Body)


class Selecting(Body):
    select: Names = []


class Page(Selecting):
    limit: Limit = 10
    offset: Offset = 0


class Checkpoint(Body):
    thread_id: str | None = None
    checkpoint_ns: str | None = None
    checkpoint_id: str | None = None
    checkpoint_map: Object | None = None  # A checkpoint's id and namespace say it all.


class AtCheckpoint(Body):
    checkpoint: Checkpoint = Checkpoint()
    checkpoint_id: str | None = None

    def place(self) -> Object:
        named = self.checkpoint.model_dump(include={"checkpoint_ns", "checkpoint_id"})
        named["checkpoint_id"] = self.checkpoint_id or named["checkpoint_id"]
        return {key: value for key, value in named.items() if value}


class Send(Body):
    node: str
    input: Any = None


class Command(Body):
    resume: Any = None
    update: Object | list[tuple[str, Any]] | None = None
    goto: Annotated[list[str | Send], BeforeValidator(_as_list)] | None = None

    def native(self) -> commands.Command[Any]:
        goto = [
            to if isinstance(to, str) else commands.Send(to.node, to.input)
            for to in self.goto or ()
        ]
        resume = commands.MISSING if self.resume is None else self.resume
        return commands.Command(update=self.update, resume=resume, goto=goto)


class Config(Body):
    configurable: Object = {}
    metadata: Object = {}
    tags: list[str] | None = None
    run_name: str | None = None
    recursion_limit: Annotated[int, Field(le=10**9)] | None = None
    max_concurrency: int | None = None


class NewRun(AtCheckpoint):
    assistant_id: str
    input: Any = None
    command: Command | None = None
    config: Config = Config()
    context: Object | None = None
    metadata: Object = {}
    interrupt_before: Names | None = None
    interrupt_after: Names | None = None
    multitask_strategy: IfBusy = "enqueue"
    if_not_exists: Literal["create", "reject"] = "reject"
    stream_mode: Modes = ["values"]
    stream_subgraphs: bool = False
    on_disconnect: Literal["cancel", "continue"] = "continue"
    # Whatever these ask for is how every run is.
    stream_resumable: bool = True
    strict_resume: bool = True
    checkpoint_during: bool = True
    durability: Literal["sync", "async", "exit"] = "sync"
    on_completion: Literal["keep"] = "keep"
    after_seconds: Literal[0] = 0
    feedback_keys: tuple[()] = ()


class Streaming(Body):
    namespace: Names = []  # A wish that a server may pass over, since the client filters too.


class Joining(Streaming):
    cancel_on_disconnect: bool = False
    stream_mode: Modes = []
    checkpoint_id: str = ""


class RunList(Page):
    status: Literal["pending", "running", "success", "error", "interrupted", "timeout"] | None = (
        None
    )


class Cancelling(Body):
    wait: bool = False
    action: Literal["interrupt"] = "interrupt"


class Update(Body):
    values: Any = None
    command: Command | None = None
    as_node: str


class Superstep(Body):
    updates: list[Update]


class Describing(Body):
    metadata: Object = {}


class NewThread(Describing):
    thread_id: str | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"
    supersteps: list[Superstep] = []


class ThreadFilter(Describing):
    status: ThreadStatus | None = None
    ids: Annotated[list[str], Field(max_length=1000)] | None = None


class ThreadSearch(ThreadFilter, Page):
    sort_by: Literal["thread_id", "status", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"


class StateQuery(AtCheckpoint, Selecting):
    subgraphs: bool = False


class StateEdit(AtCheckpoint):
    values: Any = None
    as_node: str | None = None


class HistoryQuery(AtCheckpoint, Selecting, Describing):
    limit: Limit = 10
    before: str | Object | None = None


class AssistantSearch(Page, Describing):
    graph_id: str | None = None
    name: str | None = None
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "name"
    sort_order: Literal["asc", "desc"] = "asc"


class Drawing(Body):
    xray: int | bool = False


class ItemKey(Body):
    namespace: list[str]
    key: str


class NewItem(ItemKey):
    value: Object
    index: Literal[False] | list[str] | None = None
    ttl: float | None = None


class ItemQuery(Body):
    namespace: str = ""
    key: str
    refresh_ttl: bool | None = None


class ItemSearch(Body):
    namespace_prefix: list[str] = []
    filter: Object | None = None
    query: str | None = None
    refresh_ttl: bool | None = None
    limit: Limit = 10
    offset: Offset = 0


class NamespaceSearch(Body):
    prefix: list[str] = []
    suffix: list[str] | None = None
    max_depth: int | None = None
    limit: Limit = 100
    offset: Offset = 0


def parse(data: bytes) -> Any:
    """Plain JSON. Nothing in it is taken for the name of a class."""
    too_deep = HTTPException(422, f"The body is nested more than {DEEPEST} deep. Flatten it.")
    try:
        parsed = json.loads(data or b"{}", parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    level = [parsed]
    for _ in range(DEEPEST + 1):
        holders = [each for each in level if type(each) in (dict, list)]
        if not holders:
            return parsed
        level = [x for each in holders for x in (each.values() if type(each) is dict else each)]
    raise too_deep


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a value")


def validate(model: type[B], given: Any) -> B:
    if isinstance(given, dict):  # Clients send null for what they leave out.
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        raise HTTPException(422, " ".join(map(_problem, invalid.errors()[:5]))) from None


def _problem(error: Any) -> str:
    where = ".".join(str(part)[:80] for part in error["loc"] if type(part) is str) or "The body"
    if (
        error["type"] in ("extra_forbidden", "too_long")
        and error.get("ctx", {}).get("max_length", 0) == 0
    ):
        return f"{where} is not supported. Leave it out."
    if error["type"] == "literal_error":
        return f"{where} {error['input']!r:.80} is not supported. Use {error['ctx']['expected']}."
    return f"{where}: {error['msg']}."
