from typing import Any, TypedDict

from eventpregel import START, Command, StateGraph, check, effect, interrupt, migrate

YES = Command(resume=True)


def schema(*keys):
    return TypedDict("Claim", dict.fromkeys((*keys, "out"), Any), total=False)


def alone(action, name="review", state=None, **options):
    builder = StateGraph(state or schema("amount")).add_node(name, action, **options)
    return builder.add_edge(START, name)


def claims(bank, node="review", field="amount", call="charge", question="Close?", **options):
    """Pays, and then asks."""
    pay = effect(bank.pay, name=call, **options)
    return alone(
        lambda state: {"out": [pay(state[field]), interrupt(question)]}, node, schema(field)
    )


def found(graph, **options):
    """The kind and summary of each cause that a check reports."""
    return [f"{cause.kind}: {cause.summary}" for cause in check(graph, **options).causes]


def migrated(graph, *arguments, **options):
    report = migrate(graph, *arguments, **options)
    assert report.ok, str(report)
    return list(report.migrated)
