"""The Ray Serve application, which `shotcaller serve` and `serve deploy` both run."""

import asyncio
import logging
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc  # type: ignore[import-untyped]
import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from shotcaller.actors.home import restore_home
from shotcaller.config.fields import pop_options
from shotcaller.config.files import load_settings
from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError, use_flag_names
from shotcaller.imports import pause_garbage_collection
from shotcaller.serve.gateway import Gateway
from shotcaller.serve.messages import HttpRequest, HttpResponse, call_asgi_app, replica_logger
from shotcaller.serve.options import RETRY_HEADERS, Limits, read_token_hash
from shotcaller.serve.pool_registry import PoolRegistry

# Requests beyond a full queue: those of the running batch on a CPU, health checks, and those being rejected.
EXTRA_REQUEST_CAPACITY = 64
# More than a process can have open, so that stalled connections never keep other requests from the ingress.
MAX_INGRESS_REQUESTS = 2**20
# The limit keeps a request that crashes its replica from crashing every replacement too.
MAX_ATTEMPT_COUNT = 3
# Serve logs each request at INFO, which would fill the disk. `enable_access_log` would still create each record.
LOGGING_CONFIG = {"log_level": "WARNING"}
# The ingress and the registry must outlive the loss of a worker node.
HEAD_NODE_OPTIONS = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


class Endpoint:
    """The deployment that runs one `Replica` and its HTTP routes. Serve configs refer to it by this name."""

    async def __init__(  # type: ignore[misc]
        self,
        pool_path: str,
        settings: Settings,
        limits: Limits,
        token_hash: bytes | None,
        thread_count: int | None,
        log_path: str | None,
        registry: Any,
    ) -> None:
        restore_home()
        # The operator configures a replica with flags, so its messages use flags for the lifetime of the process.
        self._contexts = ExitStack()
        self._contexts.enter_context(use_flag_names())
        if log_path:
            replica_logger.addHandler(logging.FileHandler(log_path, encoding="utf-8", errors="backslashreplace"))
        with pause_garbage_collection():
            import torch

            from shotcaller.serve.replica import Replica
            from shotcaller.serve.routes import create_http_app

        assigned_cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        torch.set_num_threads(thread_count or max(1, int(assigned_cpus)))
        replica_id = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(replica_id, pool_path, settings, registry)
        await self._replica.start()
        self._http_app = create_http_app(self._replica, limits, token_hash)

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        """Return the response to `request`."""
        return await call_asgi_app(self._http_app, request)

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        await self._replica.check_health()


class Ingress:
    """The deployment that runs the gateway behind a cluster's HTTP proxy, which never retries a request."""

    def __init__(self, endpoint: Any, limits: Limits, token_hash: bytes | None) -> None:
        self._gateway = Gateway(partial(send_with_retries, endpoint), limits, token_hash)

    async def __call__(self, request: Request) -> Response:
        """Return the response to `request`."""
        return await self._gateway.forward_request(request)


async def send_with_retries(endpoint: Any, request: HttpRequest) -> HttpResponse:
    """Send `request` to the handle `endpoint`, and again if its replica dies. Every route is idempotent."""
    for _ in range(MAX_ATTEMPT_COUNT):
        response = endpoint.remote(request)
        try:
            return await response
        except RayActorError, grpc.RpcError:
            continue
        except asyncio.CancelledError:
            response.cancel()
            raise
        except BackPressureError:
            message = "Too many requests are waiting for a replica: try again."
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message, RETRY_HEADERS) from None
        except DeploymentUnavailableError:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "No replica could start: see the log.") from None
    raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_ATTEMPT_COUNT} replicas died during this request.")


def build_endpoint(
    pool_path: str,
    settings: Settings,
    limits: Limits,
    thread_count: int | None = None,
    log_path: str | None = None,
    **deployment_options: Any,
) -> Any:
    """Return the bound `Endpoint` deployment, which serves `pool_path` with `settings` and `limits`.

    Each replica uses `thread_count` threads, by default one for each CPU that Ray assigns to it, and appends its errors
    to `log_path` as well as to Ray's logs. `deployment_options` are passed to the deployment.
    """
    registry = serve.deployment(
        PoolRegistry, ray_actor_options=HEAD_NODE_OPTIONS, max_ongoing_requests=100, logging_config=LOGGING_CONFIG
    )
    endpoint = serve.deployment(
        Endpoint,
        max_ongoing_requests=2 * limits.max_queue + EXTRA_REQUEST_CAPACITY,
        # The batcher's queue fills first. The handle's queue holds requests only while no replica is running.
        max_queued_requests=limits.max_queue + EXTRA_REQUEST_CAPACITY,
        health_check_period_s=2,
        logging_config=LOGGING_CONFIG,
        **deployment_options,
    )
    return endpoint.bind(pool_path, settings, limits, read_token_hash(), thread_count, log_path, registry.bind())


def build(args: dict[str, Any]) -> Any:
    """Return the application for a Serve config, whose `args` are `pool`, `config`, any setting and any limit."""
    keywords = {name.replace("-", "_"): value for name, value in args.items()}
    pool_path = keywords.pop("pool", None)
    if not isinstance(pool_path, str):
        raise ShotcallerError("The application's `args` need `pool`, a path that every node can read.")
    config_path = keywords.pop("config", None)
    limits = pop_options(Limits, keywords)
    settings = load_settings(keywords, config_path)
    settings.validate_not_bound()
    settings.validate_not_auto()
    ingress = serve.deployment(
        Ingress,
        ray_actor_options=HEAD_NODE_OPTIONS,
        max_ongoing_requests=MAX_INGRESS_REQUESTS,
        logging_config=LOGGING_CONFIG,
    )
    return ingress.bind(build_endpoint(pool_path, settings, limits), limits, read_token_hash())
