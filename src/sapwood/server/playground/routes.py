"""Serves the playground as one page, since with a key set no other static route is open."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

REFERENCES = {
    "style": r'<link rel="stylesheet" href="([\w.]+)">',
    "script": r'<script src="([\w.]+)"></script>',
}
POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def add_routes(app: FastAPI) -> None:
    page, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    @app.get("/", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers=headers)


def _assemble() -> tuple[str, str]:
    """The page with its files inlined, and a policy under which nothing else can run."""
    page, policy = _read("index.html"), POLICY
    for tag, pattern in REFERENCES.items():
        policy += f"; {tag}-src"
        for reference in re.finditer(pattern, page):
            text = _read(reference[1])
            page = page.replace(reference[0], f"<{tag}>{text}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            policy += f" 'sha256-{digest}'"
    return page, policy


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
