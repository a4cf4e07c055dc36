"""The options of `sapwood bench` and `sapwood cost`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sapwood.core.errors import LoadError
from sapwood.core.options import Options, amount, count, json_object, option, share, whole

T = TypeVar("T")
CACHES = ("cold", "warm", "as-is")


def several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError("expected a number above 0")
    return value


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) < 1:
        raise ValueError("expected a number from 0 to below 1, such as 0.01")
    return value


def decimal_count(text: str) -> int:
    """1M requests are a million, though 1M bytes are more."""
    return count(text.lower())


def cache_name(text: str) -> str:
    if text not in CACHES:
        raise ValueError(f"expected any of {', '.join(CACHES)}")
    return text


def limits(text: str) -> dict[str, float]:
    """Reads `ttft=2s,tpot=100ms` as seconds."""
    found = {}
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(ttft|tpot|e2e)\s*=\s*([\d.]+)\s*(ms|s)\s*", part)):
            raise ValueError("expected ttft, tpot or e2e with a unit, as in ttft=2s,tpot=100ms")
        found[match[1]] = positive(match[2]) / (1000 if match[3] == "ms" else 1)
    return found


def per_server(values: Sequence[T] | None, num_servers: int, flag: str) -> Sequence[T | None]:
    if values and len(values) not in (1, num_servers):
        raise LoadError(f"{flag} has {len(values)} values; give one, or one for each server")
    return [values[i % len(values)] if values else None for i in range(num_servers)]


@dataclass
class BenchOptions(Options):
    """The flags of `sapwood bench`."""

    urls: list[str]
    workload: str | None = option(
        None, "what to send (default: chat)", choices=("chat", "docqa", "rag", "passages", "agent")
    )
    trace: str | None = option(None, "replay a capture or an OpenAI batch file")
    requests: int | None = option(
        None, "requests in a run (default: 32, 100 in a search, or the whole trace)", parse=count
    )
    shared_tokens: int | None = option(None, "rough size of the common prefix", parse=count)
    input_tokens: int | None = option(None, "rough size of each request's own text", parse=count)
    output_tokens: int | None = option(None, "most tokens in a reply", parse=count)
    warm_up: int | None = option(
        None, "unmeasured requests before a warm run of passages (default: 300)", parse=whole
    )
    turns: int = option(3, "requests in each of the agent's conversations", parse=count)
    adapters: list[str] | None = option(
        None, "a,b,...: adapters that the conversations take in turn", parse=several(str)
    )
    extra_body: dict[str, Any] | None = option(
        None, "JSON object of fields to set in each request; null removes one", parse=json_object
    )
    cache: list[str] | None = option(
        None,
        "any of cold,warm,as-is (default: cold,warm; for a trace as-is, or warm if it repeats)",
        parse=several(cache_name),
    )
    concurrency: list[int] | None = option(
        None, "requests in flight, as 8 or 1,4,16 (default: 8)", parse=several(count)
    )
    rate: list[float] | None = option(
        None, "Poisson arrivals a second, as 2 or 1,2,4", parse=several(positive)
    )
    burst: int | None = option(None, "arrive this many at once, at --rate overall", parse=count)
    speed: list[float] | None = option(
        None, "keep a capture's own timing, this many times as fast", parse=several(positive)
    )
    slo: dict[str, float] | None = option(
        None, "the latency target, as ttft=2s,tpot=100ms,e2e=30s", parse=limits
    )
    attainment: float = option(0.95, "share of replies that must meet the target", parse=share)
    max_error_rate: float = option(0.01, "share of requests that may fail", parse=fraction)
    check: str | None = option(None, "FILE.py:FUNCTION, given (request, reply); false is a failure")
    find_capacity: bool = option(False, "search for the highest rate that holds the target")
    model: list[str] | None = option(
        None, "model name, or one for each URL (default: the first listed)", parse=several(str)
    )
    label: list[str] | None = option(None, "a name for each URL, as a,b", parse=several(str))
    api_key: str | None = option(None, "key, or one for each URL (default: OPENAI_API_KEY)")
    price_per_hour: list[float] | None = option(
        None, "dollars for one replica, or a price for each URL", parse=several(amount)
    )
    peak_rate: float | None = option(None, "requests a second to size replicas for", parse=positive)
    timeout: float = option(600.0, "seconds after which a request fails", parse=positive)
    seed: int = option(0, "seeds the prompts and the arrivals", parse=int)

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = [x for x in (self.concurrency, self.rate, self.speed) if x]
        sizes = self.workload or self.shared_tokens or self.input_tokens or self.output_tokens
        for is_wrong, message in (
            (len(levels) > 1, "choose one of --concurrency, --rate and --speed"),
            (self.trace and sizes, "--trace brings its own requests: drop --workload and sizes"),
            (self.speed and not self.trace, "--speed needs --trace"),
            (self.burst and not self.rate, "--burst needs --rate"),
            (self.adapters and self.trace, "--adapters applies to a workload, not to --trace"),
            (self.warm_up and self.workload != "passages", "--warm-up needs --workload passages"),
            (self.find_capacity and not self.slo, "--find-capacity needs --slo"),
            (
                self.find_capacity and (self.concurrency or any(len(x) > 1 for x in levels)),
                "--find-capacity chooses the load: give at most one --rate or --speed to start at",
            ),
        ):
            if is_wrong:
                raise LoadError(message)


@dataclass
class CostOptions(Options):
    """The flags of `sapwood cost`."""

    price_per_hour: list[float] | None = option(
        None, "dollars for one replica, or a price for each server", parse=several(amount)
    )
    requests_per_month: int | None = option(
        None, "requests answered in a month", parse=decimal_count
    )
    output_tokens: float | None = option(
        None, "mean tokens in a reply (default: as --bench measured)", parse=positive
    )
    replicas: int | None = option(None, "replicas to pay for (default: 1)", parse=count)
    bench: str | None = option(None, "a result of `sapwood bench --json`, to derive replicas from")
    peak_rate: float | None = option(None, "requests a second at the peak", parse=positive)
    current_replicas: int | None = option(None, "replicas paid for today", parse=count)
    migration_cost: float | None = option(None, "dollars that the move costs, once", parse=amount)

    def __post_init__(self) -> None:
        super().__post_init__()
        for is_wrong, message in (
            (not self.price_per_hour and not self.bench, "give --price-per-hour"),
            (bool(self.bench) != bool(self.peak_rate), "--bench and --peak-rate go together"),
            (self.bench and self.replicas, "give --replicas or --bench, not both"),
            (
                self.migration_cost is not None and not self.current_replicas,
                "--migration-cost needs --current-replicas",
            ),
        ):
            if is_wrong:
                raise LoadError(message)
