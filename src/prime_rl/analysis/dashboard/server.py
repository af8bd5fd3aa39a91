"""The page's HTTP server and its routes. It only reads, and only answers this machine."""

import asyncio
import errno
import gc
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

from prime_rl.analysis.arms import COLORS
from prime_rl.analysis.dashboard.conversations import rollout_page, search
from prime_rl.analysis.dashboard.groups import Listing, step_page
from prime_rl.analysis.dashboard.runs import CurveCache, Curves, Runs
from prime_rl.analysis.dashboard.tokens import mask_of, tokens_of
from prime_rl.analysis.runs import StoredRun
from prime_rl.analysis.steps import Place, read_step
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder
from prime_rl.transport.wire import LOOPBACK

Count = Annotated[int, msgspec.Meta(ge=0)]


class Query(msgspec.Struct, frozen=True):
    pass


class CurvesQuery(Query, frozen=True):
    run: str
    metrics: list[str] = []


class StepQuery(Listing, frozen=True):
    run: str
    step: Count | None = None
    eval: bool = False


class SearchQuery(Query, frozen=True):
    run: str
    q: str
    before: int | None = None


class RolloutQuery(Query, frozen=True):
    run: str
    step: Count
    rollout: Count
    eval: bool = False
    q: str = ""

    @property
    def place(self) -> Place:
        return Place(self.step, self.eval)


class MaskQuery(RolloutQuery, frozen=True, kw_only=True):
    token: Count
    ids: Count


Route = tuple[type[msgspec.Struct], Callable[[Any], object]]


def api_routes(runs: Runs) -> Mapping[str, Route]:
    named, curve_cache = runs.named, cache(CurveCache)

    def curves(folder: RunFolder, chosen: list[str]) -> Curves:
        return curve_cache(folder.metrics).curves(chosen, StoredRun(folder).summary.eval_samplings)

    return {
        "runs": (Query, lambda _: runs.entries()),
        "colors": (Query, lambda _: COLORS),
        "curves": (CurvesQuery, lambda q: curves(named(q.run), q.metrics)),
        "step": (StepQuery, lambda q: step_page(named(q.run), q.step, q.eval, q)),
        "search": (SearchQuery, lambda q: search(named(q.run), q.q, q.before)),
        "rollout": (RolloutQuery, lambda q: rollout_page(read_step(named(q.run), q.place), q.rollout, q.q)),
        "tokens": (RolloutQuery, lambda q: tokens_of(named(q.run), q.place, q.rollout)),
        "mask": (MaskQuery, lambda q: mask_of(named(q.run), q.place, q.rollout, q.token, q.ids)),
    }


GC_THRESHOLD = 200_000  # new objects between collections. At Python's 700, reading one step sets off a hundred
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
    gc.set_threshold(GC_THRESHOLD)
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
