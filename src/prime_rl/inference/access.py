"""Who may ask the server for what: the token, the size limit, and the claim by which one run holds it."""

import asyncio
import ipaddress
import logging
import os
import secrets
import time

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prime_rl.errors import UserError
from prime_rl.transport.wire import CLAIM_HEADER, CLAIM_ROUTE, CLAIMED, RESTARTED, TOKEN_VARIABLE, Claim

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM's server shows only the loggers under its own

HEALTH_ROUTE = "/health"
# Routes that take a POST, and only compute. Any other POST is taken to change the server.
STATELESS_ROUTES = frozenset(
    {
        "/detokenize",
        "/generative_scoring",
        "/inference/v1/generate",
        "/invocations",
        "/is_scaling_elastic_ep",
        "/ping",
        "/tokenize",
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/chat/completions/derender",
        "/v1/chat/completions/render",
        "/v1/completions",
        "/v1/completions/derender",
        "/v1/completions/render",
        "/v1/decisions",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/messages/render",
        "/v1/responses",
        "/v1/responses/render",
        "/v1/systemone",
    }
)


def route_of(scope: Scope) -> str:
    return get_route_path(scope).rstrip("/")


def changes_state(scope: Scope) -> bool:
    """Unless it is known not to, so that routes that vLLM adds are covered."""
    if scope.get("method") == "POST":
        return route_of(scope) not in STATELESS_ROUTES
    return scope.get("method") not in ("GET", "HEAD", "OPTIONS")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_token_for(host: str | None) -> None:
    if not is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise UserError(
            f"A server on {host or 'all addresses'} can be reached from other machines, so it needs a token. "
            f"Set {TOKEN_VARIABLE} for the server and its clients, or listen on 127.0.0.1."
        )


def refusal(status: int, message: str) -> JSONResponse:
    """An error in the shape of vLLM's own."""
    return JSONResponse({"error": {"message": message, "code": status}}, status)


class TokenGuard:
    """Demands the token for whatever changes the server, and if it is `exposed`, for all but the health check."""

    def __init__(self, app: ASGIApp, token: str | None, exposed: bool) -> None:
        self.app, self.exposed = app, exposed
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not self._guards(scope) or self._admits(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:
            message = f"This route needs the header `Authorization: Bearer` with the server's {TOKEN_VARIABLE}."
            await refusal(401, message)(scope, receive, send)

    def _guards(self, scope: Scope) -> bool:
        return changes_state(scope) or (self.exposed and route_of(scope) != HEALTH_ROUTE)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        if self._token is None or scheme.lower() != "bearer":
            return False
        return secrets.compare_digest(offered.encode("latin-1"), self._token)


class SizeLimit:
    """Refuses a body over `max_bytes`: unread if it declares its length, else as soon as it passes the limit."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self.app, self.max_bytes = app, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        complaint = f"The request is larger than inference.max_request_bytes = {self.max_bytes}."
        received = 0

        async def receive_counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.max_bytes:
                raise HTTPException(413, complaint)
            return message

        if scope["type"] == "http" and int(Headers(scope=scope).get("content-length", 0)) > self.max_bytes:
            await refusal(413, complaint)(scope, receive, send)
        else:
            await self.app(scope, receive_counting, send)


POLL_S = 0.05


class ClaimRefused(Exception):
    """The server is another run's. The message says whose."""


class Claims:
    """A claim whose lease has run out stays good until somebody else wants the server."""

    def __init__(self) -> None:
        self._held: Claim | None = None
        self._renewed = 0.0
        self._ended: dict[str, str] = {}  # why each holder's claim ended. It can't have another.

    @property
    def run(self) -> str | None:
        """The run that holds the server, while its lease lasts."""
        return self._held.run if self._held and time.monotonic() < self._renewed + self._held.lease_s else None

    def why_ended(self, holder: str) -> str | None:
        return self._ended.get(holder)

    async def grant(self, claim: Claim) -> None:
        """If another run holds the server, wait to see whether it renews its lease or has died."""
        renewed = self._renewed
        while self._is_anothers(claim) and not self.why_ended(claim.holder):
            if self._renewed != renewed:
                raise self._in_use()
            await asyncio.sleep(POLL_S)
        if reason := self.why_ended(claim.holder):
            raise ClaimRefused(reason)
        if not self.renew(claim.holder):
            resumes = self._held and claim.run and self._held.run == claim.run
            self._oust(f"{'another start of ' if resumes else ''}run {claim.run} has taken it over")
            self._held, self._renewed = claim, time.monotonic()
            logger.info("Claimed by run %s", claim.run)

    def renew(self, holder: str) -> bool:
        if self._held is None or self._held.holder != holder:
            return False
        self._renewed = time.monotonic()
        return True

    def release(self, holder: str) -> None:
        self._ended.setdefault(holder, "The run has given up its claim on the server.")
        if self._held and self._held.holder == holder:
            self._held = None

    def allow_outsider(self) -> None:
        """Let a program with no claim change the server, unless a run is using it."""
        if self.run is not None:
            raise self._in_use()
        self._oust("another program has changed it")

    def _is_anothers(self, claim: Claim) -> bool:
        if self._held is None or self.run is None:
            return False
        return self._held.holder != claim.holder and not (claim.run and claim.run == self._held.run)

    def _oust(self, cause: str) -> None:
        if self._held:
            self._ended[self._held.holder] = f"Run {self._held.run} has lost its claim on the server: {cause}."
            self._held = None

    def _in_use(self) -> ClaimRefused:
        return ClaimRefused(
            f"The server is in use by run {self.run}, and serves one run at a time. "
            "Wait for that run to end, or start another server."
        )


class ClaimGuard:
    """Only the holder may change a claimed server, and a holder that has lost its claim gets no more replies."""

    def __init__(self, app: ASGIApp, claims: Claims) -> None:
        self.app, self.claims = app, claims

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and route_of(scope) != CLAIM_ROUTE:
            holder = Headers(scope=scope).get(CLAIM_HEADER)
            if holder is None:
                try:
                    if changes_state(scope):
                        self.claims.allow_outsider()
                except ClaimRefused as error:
                    app = refusal(CLAIMED, str(error))
            elif self.claims.renew(holder):
                send = self._while_held(holder, scope, receive, send)
            elif reason := self.claims.why_ended(holder):
                app = refusal(CLAIMED, reason)
            else:
                app = refusal(RESTARTED, "This server knows no such claim. If it has started again, claim it anew.")
        await app(scope, receive, send)

    def _while_held(self, holder: str, scope: Scope, receive: Receive, send: Send) -> Send:
        """A request in flight may go on under the next holder's weights, whose version numbers look like its own."""
        cut_off = False

        async def send_or_cut_off(message: Message) -> None:
            nonlocal cut_off
            if (reason := self.claims.why_ended(holder)) is None:
                await send(message)
            elif not cut_off:
                cut_off = True
                if message["type"] == "http.response.start":
                    await refusal(CLAIMED, reason)(scope, receive, send)
                else:
                    await send({"type": "http.response.body"})

        return send_or_cut_off
