"""Seconds from launch to a first answer, and peak memory after a long prompt. Linux only.

    python -m benchmarks.footprint MODEL [MODEL ...]

The KV cache is capped at --kv-mb, and filled, so that exactly that much can be subtracted.
"""

import re
import statistics
import time
from pathlib import Path

from benchmarks.peer import SAPWOOD, make_parser, request, serving, summary
from sapwood.weights.hub import locate

HELLO = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16, "temperature": 0}


def launch_seconds(command):
    began = time.perf_counter()
    with serving(command) as (port, _):
        request(port, "/v1/chat/completions", HELLO)
        return time.perf_counter() - began


def peak_megabytes(command, kv_mb):
    with serving([*command, "--kv-cache-memory-bytes", f"{kv_mb}m"]) as (port, process):
        context = request(port, "/v1/models")["data"][0]["max_model_len"]
        request(port, "/v1/completions", {"prompt": [100] * (context - 8), "max_tokens": 8})
        status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6 - kv_mb


def main():
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--kv-mb", type=int, default=120)
    args = parser.parse_args()
    print("| Model | First answer, s | File, MB | Peak less KV, MB |\n|---|---|---|---|")
    for model in args.models:
        path, command = locate(model), [*SAPWOOD, model, "--threads", args.threads]
        files = path.glob("*.safetensors") if path.is_dir() else [path]
        file_mb = sum(file.stat().st_size for file in files) / 1e6
        launch_seconds(command)  # Brings the file into the system's cache.
        seconds = [launch_seconds(command) for _ in range(args.runs)]
        peak = statistics.median(peak_megabytes(command, args.kv_mb) for _ in range(args.runs))
        print(f"| {Path(model).name} | {summary(seconds)} | {file_mb:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
