import sys
from pathlib import Path

import pytest

pytest.importorskip("langchain_core")

from click.testing import CliRunner

from eventpregel import EventLog
from eventpregel.examples import agent, map_reduce, supervisor
from eventpregel.examples.chat_models import LocalModel, ScriptedModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Made by: python -m eventpregel.examples.map_reduce --model local:<SMOL> --record <this file>
RECORDING = Path(__file__).parent / "recordings" / "map_reduce.SmolLM2-135M-Instruct.jsonl"


def unreachable(messages):
    raise AssertionError("A replay called the model.")


@pytest.mark.parametrize(
    ("example", "said"),
    [
        (agent, "think: Ordered 40 hinges"),
        (map_reduce, "combine: The north pump stopped at dawn. The delivery"),
        (supervisor, "writing: Notice: The library opens at nine. The library closes at six."),
    ],
)
def test_each_example_records_and_replays(example, said, tmp_path, log):
    result = CliRunner().invoke(example.main, ["--record", str(tmp_path / "run.jsonl")])
    assert result.exit_code == 0, result.output
    assert "not a language model" in result.output
    assert said in result.output
    report = example.build(ScriptedModel(script=unreachable), log).replay(tmp_path / "run.jsonl")
    assert report.ok, str(report)
    assert report.effects >= 4


def test_an_order_can_be_declined():
    result = CliRunner().invoke(agent.main, ["--ask"], input="n\n")
    assert "The order was declined. 120 bolts in stock." in result.output


def test_a_real_models_run_replays_without_the_model(monkeypatch, log):
    monkeypatch.setitem(sys.modules, "transformers", None)
    report = map_reduce.build(LocalModel(model=SMOL), log).replay(RECORDING)
    assert report.ok, str(report)
    assert report.effects == 4
    assert not map_reduce.build(LocalModel(model="another"), log).replay(RECORDING).ok
    with EventLog() as loaded:
        [thread] = loaded.load(RECORDING)
        replies = [e.result for e in loaded.events(thread) if e.kind == "effect_finished"]
    assert {reply.response_metadata["model_name"] for reply in replies} == {SMOL}


@pytest.mark.parametrize(
    ("model", "module"), [("local:any", "transformers"), ("provider:any", "langchain.chat_models")]
)
def test_a_missing_package_is_named(monkeypatch, model, module):
    monkeypatch.setitem(sys.modules, module, None)
    result = CliRunner().invoke(map_reduce.main, ["--model", model])
    assert result.exit_code == 1
    assert f"This model needs {module}. Run: pip install" in result.output
