"""Seconds for workloads of many clients, beside other servers: median (range).

    python -m benchmarks.serving FILE.gguf --client PROGRAM --peer 'NAME=COMMAND' ...

The client is run as `PROGRAM URL --only WORKLOAD --seed N --json`, and prints an object with
`seconds` and `failed`. A peer's command is given --host and --port. The servers take turns, and
each run has new prompts.
"""

import itertools
import json
import shlex
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.peer import SAPWOOD, make_parser, output_of, ratio, serving, summary


def main():
    parser = make_parser(__doc__)
    parser.add_argument("file")
    parser.add_argument("--client", required=True)
    parser.add_argument("--workloads", nargs="+", default=["solo", "chat", "docqa", "rag", "agent"])
    parser.add_argument("--peer", action="append", default=[])
    parser.add_argument("--storage", action="store_true", help="also with a new --cache-storage")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for Sapwood")
    args = parser.parse_args()

    own = [*SAPWOOD, args.file, "--threads", args.threads, "--speculative-config", "off"]
    own += args.flags
    servers, folder = {"Sapwood": own}, tempfile.TemporaryDirectory()
    if args.storage:
        servers["Sapwood, storage"] = [*own, "--cache-storage", folder.name]
    for name, _, command in (peer.partition("=") for peer in args.peer):
        servers[name] = shlex.split(command)

    seconds = {workload: defaultdict(list) for workload in args.workloads}
    with ExitStack() as stack:
        ports = {name: stack.enter_context(serving(x))[0] for name, x in servers.items()}
        for workload, seed, name in itertools.product(args.workloads, range(args.runs), servers):
            flags = ["--only", workload, "--seed", seed, "--json"]
            row = json.loads(output_of([args.client, f"http://127.0.0.1:{ports[name]}", *flags]))
            print(name, row, file=sys.stderr)
            if row["failed"]:
                sys.exit(f"{name} failed {row['failed']} requests")
            seconds[workload][name].append(row["seconds"])

    print("| Workload | Server | Seconds | Sapwood's lead |\n|---|---|---|---|")
    for workload, own in seconds.items():
        for name in sorted(own, key=lambda name: statistics.median(own[name])):
            lead = "" if name == "Sapwood" else ratio(own[name], own["Sapwood"])
            print(f"| {workload} | {name} | {summary(own[name])} | {lead} |")


if __name__ == "__main__":
    main()
