"""The server that `testbed serve` runs, and the one that other commands measure."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from testbed.config.fields import REMOTE, Count, Duration, Flag, Group, Number, Pairs, PathText, setting

VLLM_KEY_VARIABLE = "VLLM_API_KEY"
_SERVE_FLAG = Flag("Server", ("serve",))
_URL_OR_LAUNCH = ("url", "launch")


def _url(text: str) -> str:
    """Checks a server's address, and adds its scheme. It is stored with a run, so it must hold no secret."""
    text = text.strip()
    if "://" not in text:
        text = f"http://{text}"
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", text):
        raise ValueError("write it as in http://127.0.0.1:8000")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("it cannot hold a name, a password or a query. Give a key with --api-key")
    return text.rstrip("/")


def _key(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not re.fullmatch(r"[!-~]+", str(value)):
        raise ValueError("it takes ASCII characters, without spaces")
    return str(value)


def _endpoint(value: Any) -> Any:
    """Reads the routes that vLLM's `--endpoint` takes too."""
    return {"/v1/completions": "completions", "/v1/chat/completions": "chat"}.get(str(value), value)


class ServerSettings(Group):
    """Where a server listens, what its API offers, and how a client reaches it."""

    host: str = setting("127.0.0.1", "Address to listen on.", _SERVE_FLAG, min_length=1)
    port: Count = setting(8000, "Port to listen on; 0 takes a free one.", _SERVE_FLAG, ge=0, le=65_535)
    simulate: bool = setting(False, "Serve filler text with no weights, at the pace of the cost model.", _SERVE_FLAG)
    enable_control_routes: bool = setting(
        False,
        "Let clients reset the prefix cache, put the engine to sleep, and list, add or drain replicas.",
        _SERVE_FLAG,
    )
    shutdown_timeout: Number = setting(
        60.0, "Seconds that open requests get to finish after SIGTERM or Ctrl-C.", _SERVE_FLAG, gt=0, le=1e6
    )
    num_gpu_blocks_override: Count | None = setting(
        None, "vLLM's --num-blocks, which counts one block more.", _SERVE_FLAG, ge=2, le=1 << 40
    )
    generation_config: PathText = setting(
        "auto",
        "Whose sampling defaults apply: auto (the model's), vllm (neutral ones), or a folder's generation_config.json.",
        Flag("Server", ("serve", "llm")),
    )
    override_generation_config: Pairs | None = setting(
        None,
        """Sampling defaults that replace those, as in '{"temperature": 0.5}'.""",
        Flag("Server", ("serve", "llm"), metavar="JSON"),
    )
    enable_auto_tool_choice: bool = setting(
        False, "Let the model choose whether to call a tool.", Flag("Server", ("serve",), needs=("tool_call_parser",))
    )
    tool_call_parser: Literal["hermes", "llama3_json"] | None = setting(
        None, "How the model writes a tool call. Default: hermes, for a call that a request forces.", _SERVE_FLAG
    )
    reasoning_parser: Literal["deepseek_r1", "qwen3"] | None = setting(
        None, "Give a chat's <think> reasoning apart from its answer.", _SERVE_FLAG
    )
    structured_outputs: Pairs | None = setting(
        None,
        """Keep every answer to a shape, as in '{"json": {"type": "object"}}' or 'regex=[a-z ]+'.""",
        Flag("Load", ("real",), metavar="JSON", adds_step_work=True),
    )
    url: Annotated[str, AfterValidator(_url)] | None = setting(
        None,
        "Measure the OpenAI-compatible server at this address.",
        Flag(
            "Server",
            REMOTE,
            ("--base-url",),
            metavar="URL",
            may_hold_secret=True,
            shapes_survey=True,
            splits_curves=False,
        ),
    )
    launch: str | None = setting(
        None,
        "Tune the server that this command starts, as in 'vllm serve MODEL'.",
        Flag("Server", ("tune",), metavar="COMMAND", sweepable=False),
        min_length=1,
    )
    launch_timeout: Duration = setting(
        "15min", "How long it may take to start.", Flag("Server", ("tune",), needs=("launch",), metavar="TIME")
    )
    endpoint: Annotated[Literal["completions", "chat"], BeforeValidator(_endpoint)] | None = setting(
        None,
        "Which API to call. Default: completions, unless the URL ends in the other.",
        Flag("Server", REMOTE, needs=_URL_OR_LAUNCH),
    )
    served_model_name: str | None = setting(
        None,
        "The model's name in requests. Default: that of --model, or the one that the server lists.",
        Flag("Server", (*REMOTE, "serve"), needs=_URL_OR_LAUNCH, standalone_in_serve=True),
        min_length=1,
    )
    api_key: Annotated[str, BeforeValidator(_key)] | None = setting(
        None,
        "The key that requests carry. It is never stored. Default: $TESTBED_API_KEY; for `serve`, else $VLLM_API_KEY.",
        Flag(
            "Server",
            (*REMOTE, "serve"),
            needs=_URL_OR_LAUNCH,
            metavar="KEY",
            stored=False,
            sweepable=False,
            may_hold_secret=True,
            standalone_in_serve=True,
            may_change_on_resume=True,
        ),
        repr=False,
    )

    @property
    def client_key(self) -> str | None:
        """The key to send to a server. vLLM's variable is another program's secret, so it is never sent."""
        return self.api_key or os.environ.get("TESTBED_API_KEY", "").strip() or None

    @property
    def key(self) -> str | None:
        """The key that guards `testbed serve`, which stands in for vLLM."""
        return self.client_key or os.environ.get(VLLM_KEY_VARIABLE, "").strip() or None
