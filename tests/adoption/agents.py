"""Agents as people build them. Nothing here knows of eventpregel, except the scripted model.

Each function takes a `World` and returns the graph, with the inputs to give it one after another.
"""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pytest

pytest.importorskip("deepagents")
pytest.importorskip("langgraph_supervisor")
pytest.importorskip("langgraph_swarm")

from deepagents import create_deep_agent
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import InjectedState, InjectedStore, ToolRuntime, tool
from langchain_core.decisions.base import BaseDecisionModel
from langchain_core.decisions.types import ChoiceAnswer, ClassifierResponse, Noul, NoulAnswer
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from pydantic import BaseModel

from eventpregel.examples.chat_models import ScriptedModel

AGENTS = {}
ASK = {"messages": [{"role": "user", "content": "Refund order A, for ann@example.com."}]}
REFUND, LOOK = ("refund", {"order": "A"}), ("look_up", {"order": "A"})


def agent(build):
    AGENTS[build.__name__] = build
    return build


def decide(*decisions):
    return Command(resume={"decisions": list(decisions)})


APPROVE = decide({"type": "approve"})


class Classifier(BaseDecisionModel):
    calls: Any
    model: str = "classifier"
    _provider = "test"

    def _classify(self, state, questions):
        self.calls.append("classify")
        answers = {
            name: NoulAnswer(type="noul", noul=0.1)
            if isinstance(question, Noul)
            else ChoiceAnswer(
                type="choice", choice="cheap", probabilities={"cheap": 1.0}, confidence=1.0
            )
            for name, question in questions.items()
        }
        return ClassifierResponse(model=self.model, answers=answers)


class World:
    """Models and tools that note each call. A reply depends on the conversation alone."""

    def __init__(self, folder):
        self.calls, self.folder = [], folder

        @tool
        def refund(order: str) -> str:
            """Refund an order."""
            self.calls.append(f"refund {order}")
            return f"refunded {order}"

        @tool
        def look_up(order: str) -> str:
            """Look up an order."""
            self.calls.append(f"look_up {order}")
            return f"{order} was bought by bob@example.com"

        self.refund, self.look_up, self.tools = refund, look_up, [refund, look_up]

    def model(self, *replies, name="model", failures=0):
        """Each reply is a text, a tool call or a list of those. The last is repeated."""

        def script(messages):
            self.calls.append(name)
            if self.calls.count(name) <= failures:
                raise ConnectionError("The model is down.")
            said = [m.response_metadata.get(name) for m in messages if m.type == "ai"]
            turn = max((each + 1 for each in said if each is not None), default=0)
            reply = replies[min(turn, len(replies) - 1)]
            text, calls = (reply, []) if isinstance(reply, str) else ("", reply)
            calls = [
                {"id": f"{name}-{turn}-{number}", "name": called, "args": args}
                for number, (called, args) in enumerate(calls if type(calls) is list else [calls])
            ]
            return AIMessage(text, tool_calls=calls, response_metadata={name: turn})

        return ScriptedModel(script=script, model=name)

    def gated(self, *middleware, replies=(LOOK, REFUND, "Done."), tools=(), **options):
        """An agent that needs approval for a refund, so that each middleware meets a resume."""
        model = self.model(*replies, failures=options.pop("failures", 0))
        gate = mw.HumanInTheLoopMiddleware({"refund": True})
        graph = create_agent(
            model, [*self.tools, *tools], middleware=[*middleware, gate], **options
        )
        return graph, [ASK, APPROVE]

    def flaky(self, failures):
        @tool
        def flaky(order: str) -> str:
            """Ask a service that is often down."""
            self.calls.append("flaky")
            if self.calls.count("flaky") <= failures:
                raise ConnectionError("The service is down.")
            return "up"

        return {"tools": [flaky], "replies": [("flaky", {"order": "A"}), REFUND, "Done."]}


@agent
def approval(world):
    return world.gated()[0], [ASK, APPROVE, ASK]


@agent
def edit(world):
    edited = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "B"}}}
    return world.gated()[0], [ASK, decide(edited)]


@agent
def rejection(world):
    return world.gated()[0], [ASK, decide({"type": "reject", "message": "Too much."})]


@agent
def parallel_calls(world):
    return world.gated(replies=[[LOOK, LOOK, ("nothing", {}), ("look_up", {})], REFUND, "Done."])


@agent
def summary(world):
    summarizer = world.model("They want a refund.", name="summarizer")
    limits = {"trigger": ("messages", 4), "keep": ("messages", 2)}
    replies = LOOK, LOOK, LOOK, REFUND, "Done."
    return world.gated(mw.SummarizationMiddleware(summarizer, **limits), replies=replies)


@agent
def to_do_list(world):
    plan = "write_todos", {"todos": [{"content": "Refund A", "status": "in_progress"}]}
    return world.gated(mw.TodoListMiddleware(), replies=[plan, REFUND, "Done."])


@agent
def model_limit(world):
    return world.gated(mw.ModelCallLimitMiddleware(thread_limit=3), replies=[REFUND, LOOK])


@agent
def model_limit_for_a_run(world):
    return world.gated(mw.ModelCallLimitMiddleware(run_limit=2), replies=[REFUND, LOOK])


@agent
def tool_limit(world):
    limit = mw.ToolCallLimitMiddleware(tool_name="look_up", thread_limit=2, run_limit=1)
    return world.gated(limit, replies=[LOOK, LOOK, REFUND, LOOK, LOOK, "Done."])


@agent
def model_retry(world):
    return world.gated(mw.ModelRetryMiddleware(initial_delay=0), failures=2)


@agent
def model_fallback(world):
    spare = world.model(REFUND, "Done by the spare.", name="spare")
    return world.gated(mw.ModelFallbackMiddleware(spare), failures=99)


@agent
def tool_retry(world):
    return world.gated(mw.ToolRetryMiddleware(initial_delay=0), **world.flaky(2))


@agent
def tool_error(world):
    return world.gated(mw.ToolErrorMiddleware(lambda *_: "It failed."), **world.flaky(99))


@agent
def personal_data(world):
    return world.gated(mw.PIIMiddleware("email", apply_to_tool_results=True))


@agent
def context_editing(world):
    editing = mw.ContextEditingMiddleware(edits=[mw.ClearToolUsesEdit(trigger=1, keep=0)])
    return world.gated(editing, mw.ModelRefusalMiddleware())


@agent
def tool_selection(world):
    selector = world.model(("ToolSelectionResponse", {"tools": ["refund"]}), name="selector")
    return world.gated(mw.LLMToolSelectorMiddleware(model=selector), replies=[REFUND, "Done."])


@agent
def tool_search(world):
    search = "search_tools", {"query": "look up an order"}
    middleware = mw.ToolSearchMiddleware(searchable_tools=["look_up"], search_tool_name=search[0])
    return world.gated(middleware, replies=[search, LOOK, REFUND, "Done."])


@agent
def tool_emulation(world):
    emulator = world.model("Made up.", name="emulator")
    return world.gated(mw.LLMToolEmulator(tools=["look_up"], model=emulator))


@agent
def decision_models(world):
    classifier = Classifier(calls=world.calls)
    cheap = mw.ModelChoice(world.model(LOOK, REFUND, "Done.", name="cheap"), "Simple requests.")
    choices = {"cheap": cheap, "dear": mw.ModelChoice(world.model("No."), "The rest.")}
    return world.gated(
        mw.ModelRouterMiddleware(choices=choices, instructions="Choose.", classifier=classifier),
        mw.AutoModeMiddleware(tools=["look_up"], classifier=classifier),
    )


@agent
def file_search(world):
    (world.folder / "orders.txt").write_text("A: 40\n")
    middleware = mw.FilesystemFileSearchMiddleware(root_path=str(world.folder), use_ripgrep=False)
    return world.gated(middleware, replies=[("glob_search", {"pattern": "*.txt"}), REFUND, "Done."])


@agent
def shell(world):
    echo = "shell", {"command": "echo hello"}
    return world.gated(mw.ShellToolMiddleware(world.folder), replies=[echo, REFUND, "Done."])


class Verdict(BaseModel):
    refunded: bool


@agent
def structured_output(world):
    replies = REFUND, ("Verdict", {"refunded": "perhaps"}), ("Verdict", {"refunded": True})
    return world.gated(replies=replies, response_format=ToolStrategy(Verdict))


@dataclass
class Context:
    user: str


class Notes(AgentState):
    notes: Annotated[list, operator.add]


@agent
def injection(world):
    @tool
    def remember(text: str, runtime: ToolRuntime[Context]) -> Command:
        """Keep a note."""
        world.calls.append("remember")
        runtime.store.put(("notes",), runtime.context.user, {"text": text})
        answer = ToolMessage(f"{len(runtime.state['messages'])}", tool_call_id=runtime.tool_call_id)
        return Command(update={"notes": [text], "messages": [answer]})

    @tool
    def recall(
        notes: Annotated[list, InjectedState("notes")], store: Annotated[BaseStore, InjectedStore()]
    ) -> str:
        """Read the notes."""
        world.calls.append("recall")
        return f"{notes} {store.get(('notes',), 'ann').value}"

    @mw.dynamic_prompt
    def prompt(request):
        return f"You serve {request.runtime.context.user}."

    return world.gated(
        prompt,
        replies=[("remember", {"text": "VIP"}), ("recall", {}), REFUND, "Done."],
        tools=[remember, recall],
        state_schema=Notes,
        context_schema=Context,
        store=InMemoryStore(),
    )


def asking_tool(world):
    @tool
    def confirm(order: str) -> str:
        """Ask a person."""
        answers = interrupt(f"Refund {order}?"), interrupt("Why?")
        world.calls.append("confirm")
        return f"{answers}"

    confirm.metadata = {"readOnlyHint": True}  # Else a fork asks before it may ask.
    return confirm, [ASK, Command(resume="yes"), Command(resume="It broke.")]


@agent
def question_in_a_tool_under_retries(world):
    confirm, inputs = asking_tool(world)
    model = world.model([LOOK, ("confirm", {"order": "A"})], "Done.")
    middleware = [mw.ToolRetryMiddleware(initial_delay=0), mw.ToolErrorMiddleware(lambda *_: "No.")]
    return create_agent(model, [confirm, world.look_up], middleware=middleware), inputs


@agent
def react_agent(world):
    confirm, inputs = asking_tool(world)
    model = world.model([LOOK, ("confirm", {"order": "A"})], "Done.")
    return create_react_agent(model, [confirm, world.look_up], prompt="Be brief."), inputs


@agent
def tool_node_with_fallbacks(world):
    model = world.model(LOOK, REFUND, "Done.")
    builder = StateGraph(MessagesState).add_edge(START, "chat").add_edge("tools", "chat")
    builder.add_node("chat", lambda state: {"messages": model.invoke(state["messages"])})
    builder.add_node("tools", ToolNode(world.tools).with_fallbacks([ToolNode([])]))
    builder.add_conditional_edges("chat", tools_condition)
    return builder.compile(interrupt_before=["tools"]), [ASK, None, None]


@agent
def supervisor(world):
    clerk, inputs = world.gated(name="clerk")
    boss = world.model(("transfer_to_clerk", {}), "All done.", name="boss")
    return create_supervisor([clerk], model=boss, output_mode="full_history").compile(), inputs


@agent
def swarm(world):
    clerk, inputs = world.gated(name="clerk")
    model = world.model(("transfer_to_clerk", {}), name="desk")
    desk = create_agent(model, [create_handoff_tool(agent_name="clerk")], name="desk")
    return create_swarm([desk, clerk], default_active_agent="desk").compile(), [*inputs, ASK]


@agent
def deep_agent(world):
    write = "write_file", {"file_path": "/plan.txt", "content": "Refund A."}
    change = "edit_file", {"file_path": "/plan.txt", "old_string": "Refund", "new_string": "Did"}
    delegate = "task", {"description": "Refund A.", "subagent_type": "clerk"}
    clerk = {
        "name": "clerk",
        "description": "Makes refunds.",
        "system_prompt": "Refund.",
        "tools": world.tools,
        "model": world.model(LOOK, REFUND, change, "Refunded.", name="clerk"),
        "interrupt_on": {"refund": True},
    }
    model = world.model(write, delegate, ("read_file", {"file_path": "/plan.txt"}), "Done.")
    return create_deep_agent(model, subagents=[clerk]), [ASK, APPROVE]


def bulky(world, backend):
    """Its middleware reads the clock, and writes files outside any tool."""

    @tool
    def dump() -> str:
        """Give more than fits a prompt."""
        world.calls.append("dump all")
        return "a line of text\n" * 12_000

    change = "write_file", {"file_path": "/notes.md", "content": "Ann likes tea."}
    model = world.model(("dump", {}), change, REFUND, "Done.")
    options = {"memory": ["/notes.md"], "interrupt_on": {"refund": True}, "store": InMemoryStore()}
    return create_deep_agent(model, [dump, world.refund], backend=backend, **options), [
        ASK,
        APPROVE,
    ]


@agent
def deep_agent_with_a_large_result(world):
    return bulky(world, None)


class Ticket(TypedDict):
    messages: list
    closed: bool


@agent
def agent_called_in_a_node(world):
    clerk, inputs = world.gated()

    def serve(state):
        *_, last = clerk.stream({"messages": state["messages"]}, stream_mode="values")
        return {"messages": last["messages"]}

    builder = StateGraph(Ticket).add_sequence([serve, ("close", lambda _: {"closed": True})])
    return builder.add_edge(START, "serve").compile(), inputs
