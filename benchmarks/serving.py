"""Seconds for a workload of many clients beside llama-server: median (range).

    python -m benchmarks.serving LLAMA_VENV FILE.gguf --client PROGRAM [--workload chat]

The client is run as `PROGRAM URL --only WORKLOAD --seed N --json`, and prints an object with
`seconds` and `failed`. Each run gets a new server, and llama-server is tried at each slot count.
"""

import json
import statistics
import sys
import tempfile
from collections import defaultdict

from benchmarks.peer import SAPWOOD, LlamaCpp, make_parser, output_of, ratio, serving, summary


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    parser.add_argument("file")
    parser.add_argument("--client", required=True)
    parser.add_argument("--workload", default="chat")
    parser.add_argument("--slots", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--storage", action="store_true", help="also with a new --cache-storage")
    args = parser.parse_args()

    servers = {"Sapwood": ([*SAPWOOD, args.file, "--threads", args.threads], None)}
    folder = tempfile.TemporaryDirectory()
    if args.storage:
        servers["Sapwood, storage"] = (
            [*servers["Sapwood"][0], "--cache-storage", folder.name],
            None,
        )
    for slots in args.slots:
        sizes = ["-t", args.threads, "-np", slots, "-c", max(4096, 1024 * slots)]
        command = [args.llama.tool("llama-server"), "-m", args.file, *sizes]
        servers[f"llama.cpp, {slots} slots"] = (command, args.llama.environment)

    seconds = defaultdict(list)
    for seed in range(args.runs):
        for name, (command, environment) in servers.items():
            with serving(command, environment) as (port, _):
                flags = ["--only", args.workload, "--seed", seed, "--json"]
                row = json.loads(output_of([args.client, f"http://127.0.0.1:{port}", *flags]))
            print(name, row, file=sys.stderr)
            if row["failed"]:
                sys.exit(f"{name} failed {row['failed']} requests")
            seconds[name].append(row["seconds"])

    print("| Server | Seconds | Sapwood's lead |\n|---|---|---|")
    for name in sorted(seconds, key=lambda name: statistics.median(seconds[name])):
        lead = "" if name == "Sapwood" else ratio(seconds[name], seconds["Sapwood"])
        print(f"| {name} | {summary(seconds[name])} | {lead} |")


if __name__ == "__main__":
    main()
