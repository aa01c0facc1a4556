"""Agent frameworks run their own tool loops against a real model, and a second run gives the same bits."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from support import published
from support.http_api import openai_client

pytestmark = pytest.mark.full

QUESTION = "How many bolts are in stock?"
COUNT = 4817  # Only the tool can tell it.
MOST_TOKENS = 48
# The model's template prints the date.
REPLAY = {"seed": 1, "time_unix_seconds": 1_700_000_000}
# Left to choose between a format and another call, this model calls again.
ONCE = "Call the tool once. When you have its result, answer with a JSON object."

Part = Literal["bolts", "nuts"]


@pytest.fixture
def server(serve):
    return serve(published.GRANITE_MOE)


# ---- inspect-ai


def run_inspect(server, responses_api):
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import tool

    asked = []

    @tool
    def count_stock():
        async def execute(part: Part):
            """Tells how many of a part are in stock.

            Args:
                part: The name of the part.
            """
            asked.append(part)
            return f'{{"count": {COUNT}}}'

        return execute

    model = get_model(
        f"openai-api/lockstep/{openai_client(server).models.list().data[0].id}",
        base_url=f"{server.http_url}/v1",
        api_key="unused",
        responses_api=responses_api,
        memoize=False,
    )
    task = inspect_ai.Task(
        [Sample(QUESTION, target=[str(COUNT), f"{COUNT:,}"])],
        solver=[use_tools(count_stock()), generate()],
        scorer=includes(),
        message_limit=6,
    )
    settings = {"temperature": 0, "max_tokens": MOST_TOKENS, "logprobs": True, "extra_body": REPLAY}
    (log,) = inspect_ai.eval(task, model, display="none", max_retries=0, **settings)
    assert log.status == "success", log.error
    assert asked == ["bolts"]
    return log.samples[0]


@pytest.mark.parametrize("responses_api", [False, True], ids=["chat", "responses"])
def test_inspect_scores_an_answer_from_a_tool(server, responses_api, tmp_path, monkeypatch):
    for name in ("INSPECT_LOG_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    first, again = (run_inspect(server, responses_api) for _ in range(2))
    assert [message.role for message in first.messages] == ["user", "assistant", "tool", "assistant"]
    assert first.scores["includes"].value == "C"
    assert len(first.output.choices[0].logprobs.content) == first.output.usage.output_tokens
    assert again.output.choices[0].logprobs == first.output.choices[0].logprobs
    assert again.messages[1].tool_calls == first.messages[1].tool_calls


# ---- The OpenAI Agents SDK


class Stock(pydantic.BaseModel):
    count: int


def run_agent(server, api, *, streamed=False, output_type=None):
    import agents

    agents.set_tracing_disabled(True)  # It would send each run to OpenAI.
    asked = []

    @agents.function_tool
    def count_stock(part: Part) -> str:
        """Tells how many of a part are in stock."""
        asked.append(part)
        return f'{{"count": {COUNT}}}'

    async def run():
        async with openai.AsyncOpenAI(
            base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0
        ) as client:
            kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
            settings = agents.ModelSettings(
                temperature=0,
                max_tokens=MOST_TOKENS,
                top_logprobs=1,
                extra_body=REPLAY,
                # With a format the model may answer at once. The SDK lifts this after the first call.
                tool_choice="required" if output_type else None,
            )
            model = kind((await client.models.list()).data[0].id, client)
            agent = agents.Agent(
                "storekeeper",
                instructions=ONCE if output_type else None,
                model=model,
                model_settings=settings,
                tools=[count_stock],
                output_type=output_type,
            )
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, max_turns=3)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert asked == ["bolts"]
    return result


def answer_logprobs(result):
    (part,) = result.raw_responses[-1].output[-1].content
    return [(entry.token, entry.logprob) for entry in part.logprobs]


@pytest.mark.parametrize("output_type", [None, Stock], ids=["text", "typed"])
def test_agents_sdk_gets_one_answer_from_both_apis_streamed_or_not(server, output_type):
    first, *others = (
        run_agent(server, api, streamed=streamed, output_type=output_type)
        for api in ("responses", "chat")
        for streamed in (False, True)
    )
    if output_type:
        assert first.final_output == Stock(count=COUNT)
    else:
        assert str(COUNT) in first.final_output.replace(",", "")
    assert len(answer_logprobs(first)) == first.raw_responses[-1].usage.output_tokens
    for other in others:
        assert other.final_output == first.final_output
        assert answer_logprobs(other) == answer_logprobs(first)
