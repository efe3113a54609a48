"""A server as a back end: the one at `--url`, or one that `--launch` starts."""

from dataclasses import replace
from typing import Any

from testbed.config import launch
from testbed.config.groups.cluster import CLIENT_TIMEOUT
from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S, delay_ns
from testbed.errors import InputError
from testbed.policy.plugins.registry import PolicySpecs
from testbed.results.records import Period
from testbed.serving.remote.connection import Connection, split_url
from testbed.serving.remote.ignored_fields import ignored_field_warnings
from testbed.serving.remote.launch import LaunchedServer, free_port
from testbed.serving.remote.load import RemoteLoad, run_in_thread
from testbed.serving.remote.recorder import RunRecorder
from testbed.serving.remote.server import RemoteServer, probe_server
from testbed.serving.sockets import allow_many_connections
from testbed.serving.structured import StructuredOutputsParams
from testbed.studies.backends.base import BackendResult, Progress, workload_info
from testbed.workload.client import Client


class RemoteBackend:
    name = "real"
    kv_bytes_per_token = None

    def __init__(self, settings: Settings) -> None:
        """Raises `InputError`."""
        if settings.structured_outputs is not None:
            StructuredOutputsParams.of(settings.structured_outputs)
        port = 0 if settings.url else free_port()
        self._url = settings.url or f"http://127.0.0.1:{port}"
        root, endpoint = split_url(self._url)
        if endpoint and settings.endpoint not in (None, endpoint):
            raise InputError(f"--url ends in another API than --endpoint {settings.endpoint}. Leave one out.")
        self._connection = Connection(root, endpoint or settings.endpoint or "completions", settings.client_key)
        self._timeout_ns = delay_ns(settings.timeout or CLIENT_TIMEOUT)
        self._command = launch.fill_command(settings, port) if settings.launch else None
        self._launched = LaunchedServer(self._command, self._connection) if self._command else None
        allow_many_connections()
        try:
            self.server = server = run_in_thread(self._meet(settings))
        except BaseException:
            self.close()
            raise
        told = (
            name
            for name in launch.placeholders(settings.launch or "") & {*launch.LAUNCHABLE_SETTINGS}
            if getattr(settings, name) is not None
        )
        self.limits: dict[str, Any] = {name: getattr(settings, name) for name in sorted(told)} | server.limits
        self.choices = PolicySpecs()
        kind = "simulated server" if server.simulated else "server"
        device = f"the launched {kind}" if settings.launch else f"the {kind} at {root}"
        self.hardware: dict[str, Any] = {
            "device": device,
            "count": settings.devices_per_replica * server.replicas,
        }
        self.warnings = (
            server.warnings
            + ["The server simulates its engine, so these are a cost model's latencies."] * server.simulated
        )

    def close(self) -> None:
        if self._launched:
            self._launched.stop()

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        """Raises `RuntimeError` if a launched server ends under the load."""
        load = RemoteLoad(self._connection, self.server, client, self._timeout_ns)
        run_in_thread(load.run(progress))
        if self._launched and (ending := self._launched.ending()):
            raise RuntimeError(f"Under load, {ending}")
        account = RunRecorder(load, client.workload, client.times_ns()[1])
        asked = workload_info(client, account.rows)
        columns = asked.columns | {"sent_ns": account.sent_ns, "released_ns": asked.columns["sent_ns"]}
        warnings = account.warnings() + ignored_field_warnings(self.server, client.workload, self._command)
        pool = {
            "role": "combined",
            "replicas": self.server.replicas,
            **self.hardware,
            "engine": self.limits,
            "work": None,
            "replica_ids": [0],
        }
        return BackendResult(
            [account.log],
            [Period(0, "serving", 0, int(account.log.column("finish_ns").max()))],
            account.figures() | {"partial": load.interrupted, "replicas": self.server.replicas},
            warnings,
            [pool],
            replace(asked, columns=columns, unknown=account.unknown),
            account.samples,
            {
                "url": self._url,
                "model": self.server.model,
                "served_model_name": self.server.name if self.server.name != self.server.model else None,
            },
        )

    async def _meet(self, settings: Settings) -> RemoteServer:
        if self._launched:
            await self._launched.start(delay_ns(settings.launch_timeout) / NS_PER_S)
        model = settings.model if "model" in settings.model_fields_set else None
        async with self._connection as connection:
            timeout_s = self._timeout_ns / NS_PER_S
            return await probe_server(
                connection, model, settings.served_model_name, timeout_s, settings.structured_outputs
            )
