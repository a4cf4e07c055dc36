"""What a bench found, as it is stored."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from sapwood.core.errors import LoadError

VERSION = 1
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Percentiles(BaseModel):
    """The spread of one latency. Each is None if nothing was measured."""

    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Target(BaseModel):
    """The service-level objective that a run must meet."""

    limits_s: dict[str, float] = {}  # By ttft, tpot and e2e.
    attainment: float = 0.95
    max_error_rate: float = 0.01


class Deployment(BaseModel):
    """A server that was measured, and its price."""

    label: str
    url: str
    model: str
    price_per_hour: Amount | None = None


class Figures(BaseModel):
    """A run's measurements, of completed requests only. None means not reported."""

    completed: int
    failed: int
    good: int  # Completed within the target.
    duration_s: float
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    requests_per_s: Amount
    output_tokens_per_s: Amount | None
    goodput_per_s: Amount
    good_tokens_per_s: Amount | None
    ttft_s: Percentiles
    tpot_s: Percentiles
    e2e_s: Percentiles
    chunk_gap_s: Percentiles
    mean_in_flight: float
    missed: str | None  # Why the run did not hold the target, if it did not.
    failures: dict[str, int]


class Setting(BaseModel):
    """What a run sent, and to which server."""

    server: str
    workload: str
    cache: str
    arrivals: str
    load: float
    offered_per_s: float | None


class Run(Figures, Setting):
    """One load against one server: its setting and its figures."""

    interrupted: bool
    abandoned: int  # In flight at the interruption.
    client_lag_p99_s: float | None

    @property
    def holds(self) -> bool:
        return not self.missed and not self.interrupted


class Capacity(BaseModel):
    """The highest rate at which a server held the target."""

    server: str
    cache: str
    rate_per_s: float | None  # None if no rate held.
    limit: str  # What stopped the rate from going higher.


class Results(BaseModel):
    """All that one `sapwood bench` found."""

    version: int = VERSION
    started: str
    workload: str
    seed: int
    target: Target
    peak_rate: float | None = None
    servers: list[Deployment] = []
    runs: list[Run] = []
    capacity: list[Capacity] = []
    warnings: list[str] = []
    interrupted: bool = False


def read_results(path: str) -> Results:
    refusal = f"{path} is not a result of `sapwood bench --json`"
    try:
        document = json.loads(Path(path).read_bytes())
        if (version := document["version"]) != VERSION:
            raise LoadError(f"{path} has result version {version!r:.40}; this reads {VERSION}")
        return Results.model_validate(document)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise LoadError(f"{refusal}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LoadError(refusal) from None
