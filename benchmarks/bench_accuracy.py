"""`sapwood bench` against a mock with known delays and faults. Fails if a figure is 5% off.

python -m benchmarks.bench_accuracy

Linux only.
"""

import json
import subprocess
import sys

from benchmarks.mock_server import Mock

TOLERANCE = 0.05
FAULTS = ("503", "drop", "error", "unfinished")


def bench(mock, *flags):
    command = [sys.executable, "-m", "sapwood", "bench", mock.url, "--cache", "cold", "--json", "-"]
    with_flags = [*command, *map(str, flags)]
    return json.loads(subprocess.run(with_flags, capture_output=True, check=True).stdout)


def errors(mock, num_tokens, *flags):
    """Latencies are held to the delays that were set; counts and rates, to the mock's record."""
    with mock:
        flags = ("--output-tokens", num_tokens, "--slo", "ttft=2s,tpot=100ms", *flags)
        [run] = bench(mock, *flags)["runs"]
    done = [x for x in mock.served if not x.fault]
    span_s = max(x.ended for x in mock.served) - mock.served[0].arrived
    truth = {
        "completed": len(done),
        "failed": len(mock.served) - len(done),
        "output_tokens": len(done) * num_tokens,
        "goodput_per_s": len(done) / span_s,
        "output_tokens_per_s": len(done) * num_tokens / span_s,
    }
    found = {name: abs(run[name] - value) / (value or 1) for name, value in truth.items()}
    e2e_s = mock.ttft_s + (num_tokens - 1) * mock.tpot_s
    for name, value in {"ttft_s": mock.ttft_s, "tpot_s": mock.tpot_s, "e2e_s": e2e_s}.items():
        found[name] = max(abs(x / value - 1) for x in run[name].values())
    return found, run["client_lag_p99_s"]


def main():
    faults = {index: FAULTS[index // 10 % 4] for index in range(5, 100, 10)}
    cases = {
        "16 at once, a tenth failing": (
            Mock(0.3, 0.02, tokens_per_chunk=3, faults=faults),
            *(31, "--requests", 100, "--concurrency", 16),
        ),
        "Poisson, 40/s": (Mock(0.3, 0.02), 31, "--requests", 100, "--rate", 40),
        "500 at once": (
            Mock(0.5, 0.05, absorbs_backlog=True),
            *(61, "--requests", 1000, "--concurrency", 500),
        ),
        "Poisson, 150/s": (Mock(0.5, 0.05), 61, "--requests", 1000, "--rate", 150),
    }
    worst = 0
    for name, (mock, *arguments) in cases.items():
        found, lag_s = errors(mock, *arguments)
        worst = max(worst, *found.values())
        figures = ", ".join(f"{figure} {error:.1%}" for figure, error in found.items())
        state = f"most in flight {mock.most_in_flight}, client lag {lag_s * 1000:.0f} ms"
        print(f"{name} ({state}): {figures}", flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
