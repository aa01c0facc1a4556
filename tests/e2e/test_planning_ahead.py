"""A step may be planned before the last one's result is known. That changes no bit."""

import pytest

from support.examples import REPETITIVE, endless_request, mixed_requests
from support.observing import metrics, wait_for_metric
from support.reply import gather
from support.tiny_tokenizer import prompt_ids

CHOICES = 4


def many_requests():
    """Each choice ends at a token that nobody can foresee, or else by its length."""
    sampling = REPETITIVE | {"logit_bias": {50: 100.0, 51: 100.0, 52: 88.0}}
    return [
        endless_request(
            prompt_ids(5 + 9 * seed, seed=seed),
            40,
            seed=seed,
            n=CHOICES,
            sampling=sampling,
            stopping={"token_ids": [52]},
        )
        for seed in range(8)
    ]


@pytest.mark.parametrize(
    "flags",
    [{"tensor_parallel": 2}, {"kv_cache_tokens": 400, "max_batch_tokens": 19}, {"draft": "ngram"}],
    ids=["ranks", "tight", "drafts"],
)
def test_replies_equal_those_of_one_step_at_a_time(plain, start_server, tiny, flags):
    requests = many_requests() + mixed_requests()
    expected = [plain.run(request) for request in requests]
    assert len({len(branch.ids) for reply in expected for branch in reply.branches.values()}) > 12
    server = start_server(tiny(), plan_ahead="always", **({"draft": "none"} | flags))
    assert server.run_together(requests) == expected
    assert metrics(server.http_url)["steps_planned_ahead_total"] > 0
    wait_for_metric(server, "kv_used_blocks", 0)


def test_a_stream_outlives_a_cancelled_neighbour_and_a_lost_worker(plain, start_server, tiny):
    request = endless_request(prompt_ids(10), 1000, logprobs={"top": 400})
    server = start_server(tiny(), plan_ahead="always", draft="none")
    stream, neighbour = server.start(request), server.start(request)
    first = next(stream)
    next(neighbour)
    neighbour.cancel()
    server.workers[0].kill()
    assert gather([first, *stream]) == plain.run(request)
