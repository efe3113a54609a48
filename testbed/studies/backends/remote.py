"""A server as a back end: the one at `--url`, or one that `--launch` starts."""

from dataclasses import replace

from testbed.config import launch
from testbed.config.groups.cluster import CLIENT_TIMEOUT
from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S, delay_ns
from testbed.errors import InputError
from testbed.json_types import Json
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
    """Measures runs against an OpenAI-compatible server. It must be closed."""

    name = "real"
    kv_bytes_per_token = None

    def __init__(self, settings: Settings) -> None:
        """Raises `InputError`."""
        if settings.structured_outputs is not None:
            # This only checks them.
            StructuredOutputsParams.of(settings.structured_outputs)
        port = 0 if settings.url else free_port()
        self._url = settings.url or f"http://127.0.0.1:{port}"
        root, endpoint = split_url(self._url)
        if endpoint and settings.endpoint not in (None, endpoint):
            raise InputError(f"--url ends in another API than --endpoint {settings.endpoint}. Leave one out.")
        self._connection = Connection(root, endpoint or settings.endpoint or "completions", settings.client_key)
        self._timeout_ns = delay_ns(settings.timeout or CLIENT_TIMEOUT)
        self._command = None
        self._launched = None
        if settings.launch:
            self._command = launch.fill_command(settings, port)
            self._launched = LaunchedServer(self._command, self._connection)
        allow_many_connections()
        try:
            self.server = server = run_in_thread(self._connect(settings))
        except BaseException:
            self.close()
            raise
        self.limits = _launched_limits(settings) | server.limits
        self.choices = PolicySpecs()
        kind = "simulated server" if server.simulated else "server"
        device = f"the launched {kind}" if settings.launch else f"the {kind} at {root}"
        self.hardware: Json = {"device": device, "count": settings.devices_per_replica * server.replicas}
        self.warnings = list(server.warnings)
        if server.simulated:
            self.warnings.append("The server simulates its engine, so these are a cost model's latencies.")

    def close(self) -> None:
        if self._launched:
            self._launched.stop()

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        """Sends the client's requests over HTTP. Raises `RuntimeError` if a launched server ends under the load."""
        load = RemoteLoad(self._connection, self.server, client, self._timeout_ns)
        run_in_thread(load.run(progress))
        if self._launched and (ending := self._launched.ending()):
            raise RuntimeError(f"Under load, {ending}")
        _, released_ns = client.times_ns()
        recorder = RunRecorder(load, client.workload, released_ns)
        info = workload_info(client, recorder.rows)
        # The client released each request a little before it really left.
        columns = info.columns | {"sent_ns": recorder.sent_ns, "released_ns": info.columns["sent_ns"]}
        warnings = recorder.warnings() + ignored_field_warnings(self.server, client.workload, self._command)
        return BackendResult(
            logs=[recorder.log],
            periods=[Period(0, "serving", 0, int(recorder.log.column("finish_ns").max()))],
            figures=recorder.figures() | {"partial": load.interrupted, "replicas": self.server.replicas},
            warnings=warnings,
            pools=[self._pool_json()],
            workload_info=replace(info, columns=columns, unknown=recorder.unknown),
            samples=recorder.samples,
            settings=self._settings_from_server(),
        )

    def _pool_json(self) -> Json:
        return {
            "role": "combined",
            "replicas": self.server.replicas,
            **self.hardware,
            "engine": self.limits,
            "work": None,
            "replica_ids": [0],
        }

    def _settings_from_server(self) -> Json:
        server = self.server
        alias = server.name if server.name != server.model else None
        return {"url": self._url, "model": server.model, "served_model_name": alias}

    async def _connect(self, settings: Settings) -> RemoteServer:
        """Starts the server if it is a launched one, and asks it what it serves."""
        if self._launched:
            await self._launched.start(delay_ns(settings.launch_timeout) / NS_PER_S)
        model = settings.model if "model" in settings.model_fields_set else None
        async with self._connection as connection:
            timeout_s = self._timeout_ns / NS_PER_S
            return await probe_server(
                connection, model, settings.served_model_name, timeout_s, settings.structured_outputs
            )


def _launched_limits(settings: Settings) -> Json:
    """Returns the engine settings that the `--launch` command gives its server."""
    names = launch.placeholders(settings.launch or "") & {*launch.LAUNCHABLE_SETTINGS}
    return {name: getattr(settings, name) for name in sorted(names) if getattr(settings, name) is not None}
