"""Our additions to vLLM's HTTP server, as an endpoint plugin. vLLM loads it only if VLLM_PLUGINS names it."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers, State
from starlette.types import ASGIApp, Receive, Scope, Send

from prime_rl.configs.inference import InferenceConfig
from prime_rl.errors import UserError
from prime_rl.inference.access import (
    ClaimGuard,
    ClaimRefused,
    Claims,
    SizeLimit,
    TokenGuard,
    changes_state,
    is_loopback,
    refusal,
    require_token_for,
)
from prime_rl.inference.patches import active_patches
from prime_rl.inference.patches.settings import active_mask_path
from prime_rl.inference.plugins import require_supported_vllm
from prime_rl.inference.validation import bound_validation, refuse_on_arrival
from prime_rl.inference.weights.loading import weight_bits
from prime_rl.inference.weights.served import NO_VERSION, LoadError, ServedPolicy
from prime_rl.transport.wire import (
    CLAIM_HEADER,
    CLAIM_ROUTE,
    CLAIMED,
    MIN_VERSION_HEADER,
    RESTARTED,
    SLEEP_ROUTE,
    STATUS_ROUTE,
    TOKEN_VARIABLE,
    WEIGHTS_ROUTE,
    Claim,
    ServerStatus,
    WeightUpdate,
)

ENGINE_POLL_S = 0.5


class Routes:
    name = "prime_rl_routes"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        require_supported_vllm()
        require_token_for(host := app.state.args.host)
        max_bytes = int(os.environ.get("PRIME_RL_MAX_REQUEST_BYTES", InferenceConfig().max_request_bytes))
        app.add_api_route(STATUS_ROUTE, status, methods=["GET"])
        app.add_api_route(WEIGHTS_ROUTE, update_weights, methods=["POST"])
        app.add_api_route(SLEEP_ROUTE, sleep, methods=["POST", "DELETE"])
        app.add_api_route(CLAIM_ROUTE, claim, methods=["POST"])
        app.add_api_route(CLAIM_ROUTE, release, methods=["DELETE"])
        app.state.claims = Claims()
        bound_validation(app)
        # The last one added sees a request first.
        app.add_middleware(VersionGuard, state=app.state)
        app.add_middleware(ClaimGuard, claims=app.state.claims)
        app.add_middleware(SizeLimit, max_bytes=max_bytes)
        app.add_middleware(TokenGuard, token=os.environ.get(TOKEN_VARIABLE), exposed=not is_loopback(host))

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        if not (weights_dir := os.environ.get("PRIME_RL_WEIGHTS_DIR")):
            raise UserError("Set PRIME_RL_WEIGHTS_DIR to the folder that weight updates may load from.")
        if (args.api_server_count or 1) > 1:
            raise UserError("One process keeps the policy version, so pass --api-server-count 1.")
        state.policy = ServedPolicy(engine_client, Path(weights_dir))
        await engine_client.update_weight_version("0")

        refuse_on_arrival(engine_client.input_processor)


async def status(request: Request) -> Response:
    engine = request.app.state.engine_client
    model, parallel = engine.model_config, engine.vllm_config.parallel_config
    reply = ServerStatus(
        model=model.served_model_name,
        vocab_size=model.get_vocab_size(),
        policy_version=request.app.state.policy.version,
        patches=active_patches(),
        mask_path=active_mask_path(),
        logprobs=model.logprobs_mode.removesuffix("_logprobs"),
        claimed_by=request.app.state.claims.run,
        unproven=request.app.state.policy.unproven,
        no_deltas=request.app.state.policy.no_deltas,
        weight_bits=weight_bits(),
        replicas=parallel.data_parallel_size_local if parallel.local_engines_only else parallel.data_parallel_size,
        max_model_len=model.max_model_len,
    )
    return Response(msgspec.json.encode(reply), media_type="application/json")


async def update_weights(request: Request) -> Response:
    state = request.app.state
    try:
        update = msgspec.json.decode(await request.body(), type=WeightUpdate)
        await _unless_it_dies(state.engine_client, state.policy.update(update))
    except (msgspec.DecodeError, UserError) as error:
        return refusal(400, str(error))
    except LoadError as error:
        return refusal(500, str(error))
    return await status(request)


async def sleep(request: Request) -> Response:
    engine, policy = request.app.state.engine_client, request.app.state.policy
    if not (engine.model_config.enable_sleep_mode or engine.vllm_config.device_config.device_type == "cpu"):
        return refusal(400, "To let this server sleep, start it with inference.vllm.enable_sleep_mode = true.")
    try:
        await _unless_it_dies(engine, policy.sleep() if request.method == "POST" else policy.wake())
    except LoadError as error:
        return refusal(500, str(error))
    return await status(request)


async def _unless_it_dies(engine: Any, work: Coroutine[Any, Any, None]) -> None:
    """A call to an engine that dies is never answered, and a request that waits for it would keep the server up."""
    task = asyncio.create_task(work)
    while not (await asyncio.wait([task], timeout=ENGINE_POLL_S))[0]:
        if engine.errored:
            task.cancel()
            raise LoadError("The engine has died.")
    task.result()


async def claim(request: Request) -> Response:
    try:
        await request.app.state.claims.grant(msgspec.json.decode(await request.body(), type=Claim))
    except msgspec.DecodeError as error:
        return refusal(400, str(error))
    except ClaimRefused as error:
        return refusal(CLAIMED, str(error))
    return await status(request)


async def release(request: Request) -> Response:
    if not (holder := request.headers.get(CLAIM_HEADER)):
        return refusal(400, f"Name the claim's holder in the header {CLAIM_HEADER}.")
    request.app.state.claims.release(holder)
    return await status(request)


class VersionGuard:
    """Keeps requests from weights that are older than they ask for, as after a restart, or only half loaded."""

    def __init__(self, app: ASGIApp, state: State) -> None:
        self.app, self.state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope.get("method") == "POST" and not changes_state(scope)
        objection = self._objection(Headers(scope=scope).get(MIN_VERSION_HEADER, "0")) if guarded else None
        await (objection or self.app)(scope, receive, send)

    def _objection(self, header: str) -> Response | None:
        try:
            wanted = int(header)
        except ValueError:
            return refusal(400, f"{MIN_VERSION_HEADER} must be an integer, got {header!r}.")
        if self.state.policy.is_asleep:
            return refusal(503, f"This server is asleep. A weight update wakes it, as does DELETE {SLEEP_ROUTE}.")
        if (version := self.state.policy.version) == NO_VERSION:
            return refusal(RESTARTED, "The last weight update failed half way. Send the weights again.")
        if version < wanted:
            return refusal(RESTARTED, f"This server has policy version {version}; the request needs at least {wanted}.")
        return None
