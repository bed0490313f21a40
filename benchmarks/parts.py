"""Where an agent's turn goes: `python -m benchmarks.parts` prints milliseconds a turn.

A timer is put around each part. The time of a part within another counts for the inner one only.
"""

import statistics
from collections import Counter
from contextlib import ExitStack
from time import perf_counter
from unittest import mock

from langchain_core.language_models import BaseChatModel

import eventpregel
from benchmarks import agents
from benchmarks.__main__ import table
from benchmarks.common import timed
from benchmarks.workloads import sample
from eventpregel.codec.copy_plans import CopyPlan
from eventpregel.integrations.langchain import models, replies
from eventpregel.log.sqlite.database import SqliteDatabase

WORKLOADS = ("model", "model-pydantic", "model-reducer", "create-agent")
COMMITS = "committing, with fsync"
COPIES = "copying the conversation for nodes, routers, reducers and the result"
CHECKS = "checking that the messages which come back are unchanged"
THEIRS = "LangChain's `invoke`, the model and the reducer"
REST = "the rest, with freeing the copies"


def parts_of(workload):
    spent, inside = Counter(), [0.0]

    def timing(part, function):
        def call(*args, **kwargs):
            inside.append(0.0)
            began = perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                whole = perf_counter() - began
                spent[part] += whole - inside.pop()
                inside[-1] += whole

        return call

    def talk(function, app, turns):
        spent.clear()  # of the warm-up
        seconds, result = timed(timing(REST, function), app, turns)
        for part in spent:
            spent[part] *= 1000 / turns
        return seconds, result

    def whole(scope, call, generate, **options):
        return replies.whole(scope, call, timing(THEIRS, generate), **options)

    with ExitStack() as patches:
        for owner, name, part in [
            (SqliteDatabase, "write", COMMITS),
            (CopyPlan, "copies", COPIES),
            (CopyPlan, "are_copies", CHECKS),
            (BaseChatModel, "invoke", THEIRS),
            (models, "_call", REST),
            *[(eventpregel, "add_messages", THEIRS)] * (workload == "model-reducer"),
        ]:
            patches.enter_context(mock.patch.object(owner, name, timing(part, vars(owner)[name])))
        patches.enter_context(mock.patch.object(models, "whole", whole))
        patches.enter_context(mock.patch.object(agents, "timed", talk))
        sample(workload)
    return dict(spent, **{"in all": spent.total()})


if __name__ == "__main__":
    rounds = [[parts_of(workload) for workload in WORKLOADS] for _ in range(5)]
    rows = [
        [
            part,
            *(
                f"{statistics.median(r[part] for r in runs):.1f}"
                for runs in zip(*rounds, strict=True)
            ),
        ]
        for part in (COMMITS, COPIES, CHECKS, THEIRS, REST, "in all")
    ]
    table(["where", *WORKLOADS], rows)
