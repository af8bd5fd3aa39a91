"""The page's HTTP server. It only reads, and only answers this machine."""

import asyncio
import errno
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from aiohttp import web

from prime_rl.dashboard.api import api_routes
from prime_rl.dashboard.runs import Runs
from prime_rl.errors import UserError
from prime_rl.transport.ports import LOOPBACK

DEFAULT_PORTS = range(7400, 7420)
# With any port, since a tunnel may use another. A site can point its own name at 127.0.0.1, but can't send these.
LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
STATIC = Path(__file__).with_name("static")
HEADERS = {
    # Trusted types make the browser refuse `innerHTML` and its kind, should the page's own code ever use them.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def listen(port: int | None) -> socket.socket:
    """Listen on `port`, or on the first of the default ones that is free."""
    for number in DEFAULT_PORTS if port is None else [port]:
        try:
            return socket.create_server((LOOPBACK, number))
        except (OSError, OverflowError) as error:
            reason = "it is in use" if getattr(error, "errno", None) == errno.EADDRINUSE else str(error).rstrip(".")
    raise UserError(f"Can't listen on port {number}: {reason}. Choose another with --port.")


def serve(runs: Runs, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM."""
    web.run_app(application(runs), sock=listener, print=None, access_log=None, shutdown_timeout=1)


def application(runs: Runs) -> web.Application:
    api = api_routes(runs)

    async def page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC / "index.html")

    async def data(request: web.Request) -> web.Response:
        if not (route := api.get(request.match_info["name"])):
            raise web.HTTPNotFound
        kind, answer = route
        try:
            query = msgspec.convert(
                {**request.query, "metrics": request.query.getall("metrics", [])}, kind, strict=False
            )
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=f"This link is not valid: {error}") from error
        try:
            body = await asyncio.to_thread(lambda: msgspec.json.encode(answer(query)))
        except (UserError, OSError) as error:
            raise web.HTTPNotFound(text=str(error)) from error
        return web.Response(body=body, content_type="application/json")

    # A link's list of metrics can outgrow aiohttp's default limit on a request's first line.
    app = web.Application(middlewares=[_only_local], handler_args={"max_line_size": 2**16})
    app.add_routes([web.get("/", page), web.static("/static", STATIC), web.get("/api/{name}", data)])
    app.on_response_prepare.append(_add_headers)
    return app


@web.middleware
async def _only_local(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    if not LOCAL_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="The dashboard answers only at localhost and 127.0.0.1.")
    return await handler(request)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
