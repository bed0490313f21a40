"""A supervisor that hands work to two subgraphs, one of which pauses for approval."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from eventpregel import START, Command, CompiledGraph, EventLog, StateGraph, effect, interrupt
from eventpregel.examples.running import command

INPUT = {"topic": "the library's opening hours"}

ARCHIVE = ["The library opens at nine.", "The library closes at six.", "The pool opens at seven."]


class Research(TypedDict, total=False):
    facts: str


class Writing(TypedDict, total=False):
    notice: str
    approved: bool


class State(Research, Writing, total=False):
    topic: str


@effect
def search_archive(topic: str) -> list[str]:
    return [line for line in ARCHIVE if line.split()[1] in topic]


def research_team(model: BaseChatModel) -> CompiledGraph:
    def search(state: State) -> State:
        return {"facts": "\n".join(search_archive(state["topic"]))}

    def condense(state: State) -> State:
        return {"facts": str(model.invoke(f"Condense these facts.\n\n{state['facts']}").text)}

    builder = StateGraph(State, output_schema=Research).add_sequence([search, condense])
    return builder.add_edge(START, "search").compile(name="research")


def writing_team(model: BaseChatModel) -> CompiledGraph:
    def draft(state: State) -> State:
        return {"notice": str(model.invoke(f"Write a short notice.\n\n{state['facts']}").text)}

    def review(state: State) -> State:
        return {"approved": bool(interrupt(f"Publish {state['notice']!r}?"))}

    builder = StateGraph(State, output_schema=Writing).add_sequence([draft, review])
    return builder.add_edge(START, "draft").compile(name="writing")


def build(model: BaseChatModel, log: EventLog) -> CompiledGraph:

    def supervise(state: State) -> Command[Literal["research", "writing", "__end__"]]:
        if "approved" in state:
            return Command(goto="__end__")
        reply = model.invoke(
            f"Choose the next team for a notice on {state['topic']}: research, or writing if the"
            f" facts are enough. Answer with one word.\n\n{state.get('facts', '')}"
        )
        # The model proposes; the code holds it to what is possible.
        if "facts" in state and "research" not in reply.text.lower():
            return Command(goto="writing")
        return Command(goto="research")

    builder = StateGraph(State)
    builder.add_node("supervise", supervise)
    builder.add_node("research", research_team(model))
    builder.add_node("writing", writing_team(model))
    for source in (START, "research", "writing"):
        builder.add_edge(source, "supervise")
    return builder.compile(checkpointer=log)


def script(messages: Sequence[BaseMessage]) -> AIMessage:
    request, _, facts = messages[-1].text.partition("\n\n")
    if request.startswith("Choose"):
        return AIMessage("writing" if facts else "research")
    text = " ".join(facts.splitlines())
    return AIMessage(text if request.startswith("Condense") else f"Notice: {text}")


main = command(build, script, INPUT, __doc__)

if __name__ == "__main__":
    main()
