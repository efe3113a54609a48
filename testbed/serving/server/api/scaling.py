"""The routes that list, add and drain replicas."""

from typing import Any

from fastapi import Request, Response

from testbed.config.pools import MAX_REAL_REPLICAS
from testbed.errors import InputError
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.middleware import read_body
from testbed.serving.server.api.responses import json_response
from testbed.serving.server.engine.async_llm import AsyncLLM
from testbed.serving.server.engine.fleet import Replica


async def list_replicas(async_llm: AsyncLLM, _: Request) -> Response:
    return json_response({"replicas": list(map(_describe, async_llm.fleet.replicas.values()))})


async def add_replica(async_llm: AsyncLLM, request: Request) -> Response:
    role = await _only_parameter(request, "role") or "combined"
    if async_llm.asleep:
        raise ApiError(409, "The engine is asleep.")
    if len(async_llm.fleet.in_state("starting", "serving", "draining")) >= MAX_REAL_REPLICAS:
        raise ApiError(409, f"There can be {MAX_REAL_REPLICAS} replicas.")
    return json_response(_describe(async_llm.fleet.add(role)), 202)


async def drain_replica(async_llm: AsyncLLM, request: Request) -> Response:
    given_id = await _only_parameter(request, "id")
    replicas_by_id = {str(replica.id): replica for replica in async_llm.fleet.replicas.values()}
    replica = replicas_by_id.get(given_id or "")
    if not replica:
        raise ApiError(404, "Give the id of a replica, as in /replicas/drain?id=1. GET /replicas lists them.", "id")
    try:
        async_llm.fleet.drain(replica)
    except InputError as error:
        raise ApiError(409, str(error)) from None
    async_llm.fleet_client.retire_drained()
    return json_response(_describe(replica), 202)


async def _only_parameter(request: Request, name: str) -> str | None:
    """Returns a query parameter, and refuses any other and a body."""
    if request.query_params.keys() - {name} or (await read_body(request)).strip() not in (b"", b"{}"):
        raise ApiError(400, f"This route takes only ?{name}=, and no body.")
    return request.query_params.get(name)


def _describe(replica: Replica) -> dict[str, Any]:
    return {
        "id": replica.id,
        "role": replica.group.role,
        "state": replica.state,
        "pid": replica.client.process.pid,
        "running": replica.load.running,
        "waiting": replica.waiting,
        "kv_usage": replica.load.kv_usage,
        "failure": replica.failure and replica.failure.message,
    }
