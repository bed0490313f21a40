import eventpregel
from eventpregel import EventLog, diff_recordings, replay_all, transcript
from tests.adoption.agents import ASK, LOOK, World, create_agent, create_supervisor


def recorded(graph):
    log = EventLog()
    eventpregel.adopt(graph, log).invoke(ASK, {"configurable": {"thread_id": "t"}})
    return log


def team(folder, *replies):
    world = World(folder)
    clerk = create_agent(world.model(LOOK, "Found.", name="clerk"), world.tools, name="clerk")
    return create_supervisor([clerk], model=world.model(*replies, name="boss")).compile()


def test_coverage_and_transcripts_of_a_langgraph_team(tmp_path):
    graph = team(tmp_path, "No need.")
    alone = recorded(graph)
    missing = replay_all(graph, alone, coverage=True).coverage
    assert {"clerk", "clerk/model", "clerk/tools"} <= set(missing.missing_nodes)
    assert ("supervisor", "clerk") in missing.missing_routes

    graph = team(tmp_path, ("transfer_to_clerk", {}), "Done.")
    together = recorded(graph)
    found = replay_all(graph, together, coverage=True).coverage
    assert found.missing_nodes == []
    assert ("supervisor", "clerk") not in found.missing_routes

    assert "clerk/tools calls look_up" in transcript(together)
    assert not diff_recordings(together, recorded(graph))
    assert diff_recordings(together, alone)
