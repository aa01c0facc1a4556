"""Runs a tool loop on token ids, and scores the whole episode. Usage: agent.py http://HOST:PORT/v1"""

import json
import sys
from typing import Any

from openai import OpenAI

MOST_TURNS = 3
STOCK = {"bolts": 4817, "nuts": 962}
PARAMETERS = {"type": "object", "properties": {"part": {"enum": list(STOCK)}}, "required": ["part"]}
TOOL: Any = {
    "type": "function",
    "name": "count_stock",
    "description": "Tells how many of a part are in stock.",
    "parameters": PARAMETERS | {"additionalProperties": False},
    "strict": True,
}


def run_tool(call: dict[str, Any]) -> dict[str, Any]:
    count = STOCK[json.loads(call["arguments"])["part"]]
    print(f"{call['name']} {call['arguments']} -> {count}")
    return {
        "type": "function_call_output",
        "call_id": call["call_id"],
        "output": json.dumps({"count": count}),
    }


def play(client: OpenAI, model: str) -> tuple[list[int], dict[int, float]]:
    """Returns the episode's ids, and by position the logprobs of those that the model wrote."""
    items: list[Any] = [{"role": "user", "content": "How many bolts are in stock?"}]
    ids: list[int] = []
    logprobs: dict[int, float] = {}
    for _ in range(MOST_TURNS):
        response = client.responses.create(
            model=model,
            input=items,
            tools=[TOOL],
            temperature=0,
            max_output_tokens=48,
            include=["message.output_text.logprobs"],
            extra_body={"return_token_ids": True, "prefix_token_ids": ids},
        )
        turn: Any = response.to_dict()
        ids = turn["prompt_token_ids"] + turn["token_ids"]
        parts = [item["content"][0] if "content" in item else item for item in turn["output"]]
        written = [entry["logprob"] for part in parts for entry in part["logprobs"]]
        logprobs.update(enumerate(written, len(turn["prompt_token_ids"])))
        results = [run_tool(item) for item in turn["output"] if item["type"] == "function_call"]
        if not results:
            print(response.output_text)
            break
        items += turn["output"] + results
    return ids, logprobs


def main(base_url: str) -> None:
    client = OpenAI(base_url=base_url, api_key="unused")
    model = client.models.list().data[0].id
    ids, logprobs = play(client, model)
    scored: Any = client.completions.create(model=model, prompt=ids, max_tokens=0, echo=True, logprobs=0)
    scores = scored.choices[0].logprobs.token_logprobs
    same = all(scores[position] == logprob for position, logprob in logprobs.items())
    print(f"The model wrote {len(logprobs)} of {len(ids)} tokens, with logprob {sum(logprobs.values()):.4f}")
    print("Scoring gives the same bits:", same)


if __name__ == "__main__":
    main(sys.argv[1])
