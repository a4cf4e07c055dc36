"""Notices what would make a run, or a comparison, misleading."""

from collections.abc import Iterator, Mapping, Sequence

from sapwood.bench.calls import Call, Json
from sapwood.bench.client import Outcome
from sapwood.bench.results import Run

Counts = Mapping[int, tuple[int | None, int | None]]  # Prompt and output tokens, by request.
MAX_OUTPUT_RATIO = 1.1
MAX_LAG_S = 0.02
SEEN_SHARE = 0.95


def token_counts(outcomes: Sequence[Outcome]) -> Counts:
    done = (x for x in outcomes if not x.failure)
    return {x.index: (x.reply.prompt_tokens, x.reply.output_tokens) for x in done}


def doubts(run: Run, calls: Sequence[Call], counts: Counts) -> Iterator[str]:
    if any(_is_short(calls[index].body, output) for index, (_, output) in counts.items()):
        yield (
            f"{run.server} ended replies before max_tokens despite ignore_eos, and so did less "
            "work: it ignores that field, or its context is too small."
        )
    if any(output is None for _, output in counts.values()):
        yield f"{run.server} sent replies without usage: they add no tokens and miss a tpot target."
    if run.cache == "cold" and (run.cached_tokens or 0) > (run.prompt_tokens or 0) / 2:
        yield (
            f"{run.server} found most of a cold run in its cache: it shares one with another URL, "
            "or its template's own opening is most of each prompt."
        )
    if run.cache == "as-is" and (run.cached_tokens or 0) > SEEN_SHARE * (run.prompt_tokens or 0):
        yield (
            f"{run.server} had nearly every prompt cached whole. If it has served them before, "
            "use --cache warm."
        )
    if (run.client_lag_p99_s or 0) > max(MAX_LAG_S, 0.05 * (run.ttft_s.p50 or 0)):
        yield f"This client was short of CPU while it measured {run.server}: see client_lag_p99_s."


def _is_short(body: Json, output_tokens: int | None) -> bool:
    limit = body.get("max_tokens") if body.get("ignore_eos") else None
    return isinstance(limit, int) and output_tokens is not None and output_tokens < limit


def differences(names: tuple[str, str], first: Counts, second: Counts) -> Iterator[tuple[str, str]]:
    """Compares the requests that both servers completed. Yields a topic and a warning."""
    for column, topic in enumerate(("prompt", "output")):
        both = [(first[i][column], second[i][column]) for i in first.keys() & second.keys()]
        if not (pairs := [(a, b) for a, b in both if a and b]):
            continue
        one, other = (sum(side) / len(pairs) for side in zip(*pairs, strict=True))
        means = f"{one:,.1f} a request on {names[0]}, {other:,.1f} on {names[1]}"
        if topic == "prompt" and any(a != b for a, b in pairs):
            yield topic, f"Prompt token counts differ ({means}): their templates or tokenizers do."
        if topic == "output" and max(one, other) > MAX_OUTPUT_RATIO * min(one, other):
            yield topic, f"Output token counts differ ({means}): they did unequal work."


def untried_loads(runs: Sequence[Run]) -> Iterator[str]:
    pushed = {(run.server, run.cache) for run in runs if not run.holds}
    for server in dict.fromkeys(x.server for x in runs if (x.server, x.cache) not in pushed):
        yield f"{server} held every load tried, and may cost less than shown: use --find-capacity."
