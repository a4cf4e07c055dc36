"""llama-server's second paths for routes that are here already."""

from starlette.types import ASGIApp, Receive, Scope, Send

ALIASES = {
    "/v1/health": "/health",
    **{path: f"/v1{path}" for path in ("/models", "/chat/completions", "/responses")},
    **dict.fromkeys(("/reranking", "/v1/reranking"), "/v1/rerank"),
}


class PathAliasesMiddleware:
    """Renames a path first, so that keys, captures and routing to replicas treat both alike."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if path := ALIASES.get(scope.get("path", "")):
            scope["path"], scope["raw_path"] = path, path.encode()
        await self._app(scope, receive, send)
