"""Map-reduce: summarise each report in a task of its own, then write one note from them all."""

import operator
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from eventpregel import START, CompiledGraph, EventLog, Send, StateGraph
from eventpregel.examples.running import command

INPUT = {
    "reports": [
        "The north pump stopped at dawn. A worn seal let water into the motor. It runs again.",
        "The delivery of pipes is two days late. Snow has closed the mountain road.",
        "The reservoir is nearly full. It rained on five of the last seven days.",
    ]
}


class State(TypedDict, total=False):
    reports: list[str]
    summaries: Annotated[list[str], operator.add]
    note: str


def build(model: BaseChatModel, log: EventLog) -> CompiledGraph:

    def fan_out(state: State) -> list[Send]:
        return [Send("summarise", report) for report in state["reports"]]

    def summarise(report: Any) -> State:
        reply = model.invoke(f"{report}\n\nWhat happened? Answer in one sentence.")
        return {"summaries": [str(reply.text)]}

    def combine(state: State) -> State:
        # The summaries are in the order of the reports, whichever task finished first.
        points = "\n".join(state["summaries"])
        reply = model.invoke(f"{points}\n\nWhat is the news? Answer in one paragraph.")
        return {"note": str(reply.text)}

    builder = StateGraph(State)
    builder.add_node("summarise", summarise)
    builder.add_node("combine", combine)
    builder.add_conditional_edges(START, fan_out, ["summarise"])
    builder.add_edge("summarise", "combine")
    return builder.compile(checkpointer=log)


def script(messages: Sequence[BaseMessage]) -> AIMessage:
    """The first sentence of each line."""
    lines = messages[-1].text.partition("\n\n")[0].splitlines()
    return AIMessage(" ".join(f"{line.partition('.')[0]}." for line in lines))


main = command(build, script, INPUT, __doc__)

if __name__ == "__main__":
    main()
