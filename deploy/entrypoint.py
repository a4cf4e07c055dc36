"""An image's command: `sapwood serve`, on every interface as in vLLM's image."""

import logging
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from healthcheck import ADDRESS_FILE

from sapwood.cli.flags import read_flags
from sapwood.cli.main import main, parse
from sapwood.core.errors import LoadError
from sapwood.core.server_options import ServerOptions

DEFAULTS = {"host": "0.0.0.0"}
LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def note_address(words):
    """Writes the server's address for the health check. `main` reports a bad line."""
    logging.disable()
    with suppress(LoadError, OSError):
        server = read_flags(parse(words, DEFAULTS), ServerOptions)
        ADDRESS_FILE.write_text(f"{LOOPBACKS.get(server.host, server.host)} {server.port}")
    logging.disable(logging.NOTSET)


def make_cache_writable():
    """Links a read-only model cache, often another user's, into a writable one."""
    home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    hub = Path(os.environ.get("HF_HUB_CACHE") or home / "hub").absolute()
    if os.access(next(x for x in (hub, *hub.parents) if os.access(x, os.F_OK)), os.W_OK):
        return
    own = Path(tempfile.mkdtemp(prefix="huggingface"))
    with suppress(OSError):
        shutil.copyfile(home / "token", own / "token")
    with suppress(OSError):  # A file that cannot be read is downloaded again.
        unfinished = shutil.ignore_patterns(".locks", "*.incomplete")
        shutil.copytree(hub, own / "hub", symlinks=True, ignore=unfinished, copy_function=_link)
    os.environ |= {"HF_HOME": str(own), "HF_HUB_CACHE": str(own / "hub")}
    print(
        f"sapwood: warning: user {os.getuid()} cannot write to {hub}, so downloads will not be "
        "kept: mount it writable, and pass its owner as --user",
        file=sys.stderr,
    )


def _link(source, target):
    if "refs" in Path(source).parts:  # The hub's client rewrites these.
        shutil.copyfile(source, target)
    elif os.access(source, os.R_OK):
        Path(target).symlink_to(source)


if __name__ == "__main__":
    words = ["serve", *sys.argv[1:]]
    note_address(words)
    make_cache_writable()
    main(words, DEFAULTS)
