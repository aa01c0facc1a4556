"""Far into a sequence, scoring and speculating give the bits that generating gave."""

from pathlib import Path

from bench.harness import some_ids
from kit.host import Host
from kit.models import SMALL_MODELS, SeededModel, folder_of, models_of, need_context
from kit.results import require
from kit.servers import TOP_FIVE, require_same, seeded_request, serve
from support.server import Server

POSITIONS = (4096, 100_000)  # Attention's splits change their size at the first.
TOKENS = 48  # Half of them lie before the position.
SHORT_LENGTHS = (1, 33, 130)

# In a model's last layer only the rows that are sampled attend, so a CPU is quick with one layer.
MODELS = SMALL_MODELS | {"tiny": SeededModel("llama3", 1, 64, 1, 1, 64, 64, context=131_072)}


def check_across(server: Server, position: int) -> None:
    prompt = some_ids(position - TOKENS // 2)
    generated = server.run(seeded_request(prompt, TOKENS)).only
    require(generated.tokens[0].position < position < generated.tokens[-1].position, "it was not crossed")
    scored = server.score(prompt, generated.ids, logprobs=TOP_FIVE).only
    require_same("scoring", scored.tokens, generated.tokens)


def check_among_others(server: Server, position: int) -> None:
    """The prompt is cached, so the long sequence soon decodes beside the short ones."""
    prompt = some_ids(position - TOKENS // 2)
    shorts = [seeded_request(some_ids(length, "short"), 4 * TOKENS) for length in SHORT_LENGTHS]
    alone = [server.run(request) for request in (*shorts, seeded_request(prompt, TOKENS))]
    guess = alone[-1].only.ids
    guess[TOKENS // 2] ^= 1
    together = server.run_together([*shorts, seeded_request(prompt, TOKENS, prediction=guess)])
    require(together[-1].usage.drafted_tokens, "nothing was drafted")
    for actual, expected in zip(together, alone, strict=True):
        require_same("in a batch", actual.only.tokens, expected.only.tokens)


def check_position(host: Host, folder: Path, position: int, prefix: str = "") -> None:
    for name, check, cached in [
        ("scored", check_across, False),
        ("drafted among short sequences", check_among_others, True),
    ]:
        with host.results.check(f"{prefix}{name} across position {position}"):
            need_context(folder, position + TOKENS)
            with serve(host, folder, position + TOKENS, no_prefix_cache=not cached) as server:
                check(server, position)


def run(host: Host) -> None:
    for position in POSITIONS:
        check_position(host, folder_of(host, MODELS[host.size]), position)
    for model in models_of(host, "gpt_oss", "qwen3_5_text"):
        check_position(host, folder_of(host, model), POSITIONS[0], f"{model.family}: ")
