"""Parses the command line. Each command imports what it needs once it is chosen."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from sapwood.cli import bench, cost
from sapwood.cli.flags import add_flags, read_flags
from sapwood.core.errors import EngineError, LoadError, RequestError
from sapwood.core.options import ChatOptions, EngineOptions, Options, ServerOptions


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sapwood", description="Run and serve language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, options in (
        ("serve", "serve a model over HTTP, with OpenAI's API", ServerOptions),
        ("chat", "talk to a model in the terminal", ChatOptions),
        ("inspect", "say what a model is, and whether it fits here", Options),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("model", metavar="MODEL", help="a hub id, a folder or a GGUF file")
        add_flags(command, options, name)
        add_flags(command, EngineOptions, "engine")
    for name, tool in (("bench", bench), ("cost", cost)):
        command = commands.add_parser(name, help=tool.SUMMARY, description=tool.SUMMARY)
        command.set_defaults(run=tool.run)
        tool.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
    # These libraries' thread pools would only compete with the kernels for cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        if "run" in arguments:
            arguments.run(arguments)
            return
        engine = read_flags(arguments, EngineOptions)
        if arguments.command == "serve":
            from sapwood.cli.serve import serve

            logging.getLogger("sapwood").setLevel(logging.INFO)
            serve(engine, read_flags(arguments, ServerOptions))
        elif arguments.command == "inspect":
            from sapwood.cli.inspect import inspect

            inspect(engine)
        else:
            from sapwood.cli.chat import chat

            chat(engine, read_flags(arguments, ChatOptions))
    except (LoadError, RequestError, EngineError) as error:
        # A message can quote a file, and must stay one line of plain text.
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error))
        sys.exit(f"sapwood: error: {message}")
    except KeyboardInterrupt:
        sys.exit(130)
