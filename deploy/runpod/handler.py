"""A Runpod serverless worker. It starts `sapwood serve` on loopback, and passes each job to it."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection

import aiohttp
import runpod

# Runpod checks keys itself, and a job brings none.
KEY_VARIABLES = ("SAPWOOD_API_KEY", "VLLM_API_KEY")
READING_ROUTES = re.compile(r"/v1/models(/.*)?|/version|/metrics|/v1/responses/[^/]+")


def read_job(given):
    """Returns a job's route and body. Runpod's OpenAI endpoint sends the first form."""
    match given:
        case {"openai_route": str(route)} if re.fullmatch(r"(/[\w.:@-]+)+", route):
            return route, given.get("openai_input")
        case {"openai_route": route}:
            raise ValueError(f"openai_route must be a path such as /v1/completions: {route!r:.80}")
        case {"messages": _} | {"prompt": _}:
            body = dict(given)
            if not isinstance(sampling := body.pop("sampling_params", None) or {}, dict):
                raise ValueError("sampling_params must be an object")
            if body.pop("apply_chat_template", False) and "messages" not in body:
                body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
            route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            return route, body | sampling
    raise ValueError("the input needs messages, prompt or openai_route")


async def handle(port, job):
    """Yields a reply, or a stream's events as text. An output with `error` fails the job."""
    try:
        route, body = read_job(job["input"])
    except ValueError as error:
        yield {"error": str(error)}
        return
    method, body = ("GET", None) if READING_ROUTES.fullmatch(route) else ("POST", body or {})
    url, patience = f"http://127.0.0.1:{port}{route}", aiohttp.ClientTimeout()
    async with aiohttp.request(method, url, json=body, timeout=patience) as reply:
        if not reply.ok:
            yield {"error": f"HTTP {reply.status}: {await reply.text()}"}
        elif reply.content_type == "text/event-stream":
            async for output in _events(reply):
                yield output
        else:
            yield await (reply.json() if reply.content_type == "application/json" else reply.text())


async def _events(reply):
    """Yields all the whole events that have come, since each output costs a request."""
    unsent = b""
    async for data in reply.content.iter_any():
        events, gap, unsent = (unsent + data).rpartition(b"\n\n")
        if gap:
            yield (events + gap).decode()
        if failure := re.search(
            rb'(?m)^data: {"(error"|type":"(error|response.failed)").*', events
        ):
            yield {"error": failure[0].decode().removeprefix("data: ")}


@contextmanager
def serving():
    """Yields the port once the server is healthy. A worker must not outlive its server."""
    if not (model := os.environ.get("MODEL_NAME")):
        sys.exit("sapwood: error: set MODEL_NAME to a hub id, a folder or a GGUF file")
    try:
        flags = shlex.split(os.environ.get("SAPWOOD_ARGS", ""))
    except ValueError as error:
        sys.exit(f"sapwood: error: SAPWOOD_ARGS cannot be split: {error}")
    if own := [x for x in flags if re.match(r"--(host|port|api[-_]key)(=|$)", x)]:
        flag = own[0].partition("=")[0]
        sys.exit(f"sapwood: error: SAPWOOD_ARGS cannot have {flag}: Runpod takes the requests")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "sapwood", "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = {k: x for k, x in os.environ.items() if k not in KEY_VARIABLES}
    is_stopping = threading.Event()

    def exit_with(server):
        code = server.wait()
        if not is_stopping.is_set():
            print(f"sapwood: error: the server exited with {code}", file=sys.stderr, flush=True)
            os._exit(1)

    with subprocess.Popen(command, env=environment) as server:
        threading.Thread(target=exit_with, args=[server], daemon=True).start()
        try:
            while not _is_healthy(port):
                time.sleep(0.05)
            yield port
        finally:
            is_stopping.set()
            server.terminate()


def _is_healthy(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def main():
    if not re.fullmatch(r"[1-9]\d*", most := os.environ.get("MAX_CONCURRENCY", "64")):
        sys.exit(f"sapwood: error: MAX_CONCURRENCY {most!r} is not a number of at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with serving() as port:
        runpod.serverless.start(
            {
                "handler": partial(handle, port),
                "concurrency_modifier": lambda _: int(most),
                "return_aggregate_stream": True,
            }
        )


if __name__ == "__main__":
    main()
