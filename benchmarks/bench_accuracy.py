"""`sapwood bench` against a mock with known delays and faults. Fails if a figure is 5% off.

python -m benchmarks.bench_accuracy

Linux only.
"""

import gc
import json
import subprocess
import sys
from statistics import quantiles

from benchmarks.mock_server import Mock
from sapwood.bench.wire import allow_connections

TOLERANCE = 0.05
FAULTS = ("503", "drop", "error", "unfinished")
TTFT_LIMIT_S = 0.7


def bench(mock, flags):
    with mock:
        command = [sys.executable, "-m", "sapwood", "bench", mock.url, "--json", "-"]
        done = subprocess.run([*command, *flags.split()], capture_output=True, check=True)
    return json.loads(done.stdout)


def figure_errors(mock, num_tokens, flags):
    """Latencies are held to the delays that were set; counts and rates, to the mock's record."""
    flags += f" --cache warm --output-tokens {num_tokens} --slo ttft={TTFT_LIMIT_S}s"
    [run] = bench(mock, flags)["runs"]
    done = [x for x in mock.served if not x.fault]
    span_s = max(x.ended for x in mock.served) - mock.served[0].arrived
    truth = {
        "completed": len(done),
        "failed": len(mock.served) - len(done),
        "output_tokens": len(done) * num_tokens,
        "cached_tokens": sum(x.cached_tokens for x in done),
        "goodput_per_s": sum(mock.ttft_s * x.slowness <= TTFT_LIMIT_S for x in done) / span_s,
        "output_tokens_per_s": len(done) * num_tokens / span_s,
    }
    found = {name: abs(run[name] - value) / (value or 1) for name, value in truth.items()}
    slowness = quantiles((x.slowness for x in done), n=100, method="inclusive")
    e2e_s = mock.ttft_s + (num_tokens - 1) * mock.tpot_s
    for name, delay_s in {"ttft_s": mock.ttft_s, "tpot_s": mock.tpot_s, "e2e_s": e2e_s}.items():
        ratios = (run[name][f"p{x}"] / (delay_s * slowness[x - 1]) for x in (50, 95, 99))
        found[name] = max(abs(ratio - 1) for ratio in ratios)
    return found


def capacity_error(mock):
    """Evenly spaced arrivals wait for nothing until they come faster than the slots empty."""
    flags = "--cache cold --output-tokens 2 --requests 120 --find-capacity --slo ttft=300ms"
    [found] = bench(mock, f"{flags} --burst 1 --rate 27")["capacity"]
    return {"rate_per_s": abs(found["rate_per_s"] / (mock.slots / mock.ttft_s) - 1)}


def main():
    gc.disable()  # The mock runs in this process, and its pauses would count as errors.
    allow_connections()
    faults = {index: FAULTS[index // 10 % 4] for index in range(5, 100, 10)}
    # A fifth miss the target, and by enough that p50, p95 and p99 all differ.
    slowness = {index: 3 + index / 25 for index in range(2, 100, 5)}
    cases = {
        "16 at once, a tenth failing and a fifth slow": (
            Mock(0.3, 0.02, tokens_per_chunk=3, faults=faults, slowness=slowness, has_cache=True),
            *(figure_errors, 31, "--requests 100 --concurrency 16 --shared-tokens 90"),
        ),
        "Poisson, 40/s, a fifth slow": (
            Mock(0.3, 0.02, slowness=slowness),
            *(figure_errors, 31, "--requests 100 --rate 40"),
        ),
        "500 at once": (
            Mock(0.5, 0.05, absorbs_backlog=True),
            *(figure_errors, 61, "--requests 1000 --concurrency 500"),
        ),
        "Poisson, 150/s": (Mock(0.5, 0.05), figure_errors, 61, "--requests 1000 --rate 150"),
        "Capacity of 10 slots that take 0.25 s": (Mock(0.25, slots=10), capacity_error),
    }
    worst = 0
    for name, (mock, measure, *arguments) in cases.items():
        found = measure(mock, *arguments)
        worst = max(worst, *found.values())
        figures = ", ".join(f"{figure} {error:.1%}" for figure, error in found.items())
        print(f"{name} (most in flight {mock.most_in_flight}): {figures}", flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
