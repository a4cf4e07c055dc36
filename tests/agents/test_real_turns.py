"""Whole turns of an agent on a real model, whose template knows nothing of tools."""

import asyncio
import subprocess
import sys
from pathlib import Path

import agents
import jsonschema
import openai
import pydantic
import pytest

from tests.support.dialects import DIALECTS, tool_result
from tests.support.server import Running

ORDER = {"type": "string", "pattern": "^A[0-9]{3}$"}
PARAMETERS = {"type": "object", "properties": {"order_id": ORDER}, "required": ["order_id"]}
FUNCTIONS = [{"name": "find_order", "description": "Finds an order.", "parameters": PARAMETERS}]


class Status(pydantic.BaseModel):
    has_shipped: bool


@pytest.fixture(scope="module")
def server(smollm):
    with Running(smollm) as running:
        yield running


def test_every_dialect_plays_the_same_turn_streamed_or_not(server):
    """The second playing of each is a retried request."""
    turns = []
    for dialect in DIALECTS:
        for stream in (False, True):
            messages, answers = [{"role": "user", "content": "Where is my order A123?"}], []
            for result, is_error in (("timed out", True), ("shipped", False)):
                answer = dialect(
                    server, messages, stream, functions=FUNCTIONS, must_call=True, max_tokens=99
                )
                assert answer.ending == "calls"
                for _, arguments in answer.calls:
                    jsonschema.validate(arguments, PARAMETERS)
                messages += answer.history
                messages += [tool_result(dialect, x, result, is_error) for x in answer.call_ids]
                answers.append(answer)
            answers.append(dialect(server, messages, stream, functions=FUNCTIONS, max_tokens=12))
            turns.append(answers)
    assert turns[0][0].calls[0] == ("find_order", {"order_id": "A123"})
    assert all(turn == turns[0] for turn in turns)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.sweep(3)
def test_the_agents_sdk(server, kind, stream):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def find_order(order_id: str = pydantic.Field(pattern=ORDER["pattern"])) -> str:
        """Finds an order."""
        asked.append(order_id)
        if len(asked) == 1:
            raise TimeoutError("the database is busy")
        return "shipped"

    async def run(**settings):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            own = agents.ModelSettings(temperature=0, tool_choice="find_order", max_tokens=80)
            agent = agents.Agent("desk", model=kind("m", client), model_settings=own, **settings)
            if not stream:
                return await agents.Runner.run(agent, "Has my order A123 shipped?")
            result = agents.Runner.run_streamed(agent, "Has my order A123 shipped?")
            async for _ in result.stream_events():
                pass
            return result

    for _ in range(2):
        assert isinstance(
            asyncio.run(run(tools=[find_order], output_type=Status)).final_output, Status
        )
    assert len(asked) >= 2 and "A123" in asked[0]


def test_the_example_runs_as_written(server):
    example = Path(__file__).parents[2] / "examples/support_agent.py"
    printed = subprocess.check_output([sys.executable, example, f"{server.url}/v1"], text=True)
    assert "find_order" in printed and "Ticket(" in printed
