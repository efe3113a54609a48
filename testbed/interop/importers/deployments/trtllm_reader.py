"""Reads `trtllm-serve`'s YAML file, and what it spells in a way of its own."""

import json
from typing import Any

from testbed.config.engines.launch_parts import CONFIG_KEY_PREFIX
from testbed.config.engines.trtllm_config import CONFIG_KEYS
from testbed.config.fields import as_list
from testbed.interop.importers.deployments.arguments import Argument, flattened
from testbed.interop.importers.deployments.server_reader import ServerReader
from testbed.interop.importers.deployments.variables import marked_names, unresolved

# The keys that are also flags.
_FLAG_KEYS = (
    *("max_num_tokens", "max_batch_size", "max_seq_len", "tensor_parallel_size", "pipeline_parallel_size"),
    *("moe_expert_parallel_size", "enable_attention_dp"),
)
_FLAGS_OF_KEYS = {
    **{key: f"--{key}" for key in ("max_num_tokens", "max_batch_size", "max_seq_len")},
    **{key: f"--{key}" for key in ("enable_attention_dp", "enable_chunked_prefill")},
    "tensor_parallel_size": "--tp_size",
    "pipeline_parallel_size": "--pp_size",
    "moe_expert_parallel_size": "--ep_size",
    "kv_cache_config.free_gpu_memory_fraction": "--kv_cache_free_gpu_memory_fraction",
    "kv_cache_config.dtype": "--kv_cache_dtype",
}
# The values of `scheduler_config` that the simulated scheduler has: the defaults. Any other is named as not modelled.
_SIMULATED_SCHEDULING = {
    "context_chunking_policy": "FIRST_COME_FIRST_SERVED",
    "waiting_queue_policy": "fcfs",
    "context_scheduling_policy": "fcfs",
    "enable_prefix_aware_scheduling": True,
    "use_python_scheduler": False,
}
_METHODS = {"mtp": "mtp", "eagle": "eagle3", "eagle3": "eagle3", "ngram": "ngram", "drafttarget": "draft_model"}


class TrtllmReader(ServerReader):
    aliases = {  # noqa: RUF012
        "--extra_llm_api_options": "--config",
        "--extra-engine-args": "--config",
        "--model-path": "--model",
        "--moe_expert_parallel_size": "--ep_size",
    }

    def read_config(self) -> None:
        is_dynamo = any(argument.flag == "--extra-engine-args" for argument in self.arguments.left)
        self._config = dict(flattened(self.arguments.config("--config")))
        # Before 1.3, and in a Dynamo worker, the file wins over the flags.
        if self.profile.release >= "1.3" and not is_dynamo:
            for key, flag in _FLAGS_OF_KEYS.items():
                if self.arguments.peek(flag):
                    self._config.pop(key, None)
        for key in _FLAG_KEYS:
            if key in self._config:
                self.arguments.override(key, self._config.pop(key))

    def _key(self, key: str) -> Any:
        """Takes a key of the YAML file."""
        value = self._config.pop(key, None)
        if isinstance(value, str) and marked_names(value):
            raise unresolved(value, key)
        return value

    def read_layout(self) -> None:
        experts = self.arguments.size(self.profile.flag("expert_parallel_size"), "expert_parallel_size")
        self.values["expert_parallel_size"] = experts if experts > 1 else None
        self.values["replicas"] = 1
        if self.arguments.switch("--enable_attention_dp"):
            # Each GPU is a rank.
            ranks = self.values.pop("tensor_parallel_size", 1)
            self.values |= {"replicas": ranks, "attn_dp_size": ranks}
        if self.arguments.text("--backend", keeps=True) == "pytorch":
            self.arguments.take("--backend")
        role = (self.arguments.text("--server_role", keeps=True) or "").lower()
        self.role = self.role or {"context": "prefill", "generation": "decode"}.get(role)
        if "cache_transceiver_config.backend" in self._config and not self.role:
            self.role = self._role_by_name()

    def _role_by_name(self) -> str | None:
        """Prefill and decode servers take the same flags, so only their names or their files' tell them apart."""
        names = " ".join([self.process.place, *self.process.words[1:]]).lower()
        if any(part in names for part in ("prefill.", "prefill ", "context", "ctx")) and "decode" not in names:
            return "prefill"
        return "decode" if any(part in names for part in ("decode", "gen")) else None

    def read_features(self) -> None:
        for name, key in CONFIG_KEYS.items():
            value = self._key(key)
            if "." in name:
                self.set_parameter(name, value)
            elif isinstance(value, str) and name in ("scheduler", "mamba_ssm_cache_dtype"):
                if not self.choose(name, value):
                    self._config[key] = value
            elif value is not None:
                self.values[name] = value
        if self.choose("kv_cache_dtype", self._config.get("kv_cache_config.dtype")):
            self._key("kv_cache_config.dtype")
        if isinstance(tokens := self._key("kv_cache_config.max_tokens"), int):
            self.values["num_blocks"] = tokens // int(self.values.get("block_size", self.profile.block_size))
        if (is_off := self._key("disable_overlap_scheduler")) is not None:
            self.values["async_scheduling"] = not is_off
        if self._key("attention_dp_config.enable_balance"):
            self.values["attn_dp_balance"] = True
            for name in ("timeout_iters", "batching_wait_iters"):
                self.values[f"attn_dp_{name}"] = self._key(f"attention_dp_config.{name}")
        if isinstance(size_bytes := self._key("kv_cache_config.host_cache_size"), int) and size_bytes:
            self.add_host_tier(size_bytes)
        self._read_scheduling()
        self._read_graphs()
        self._read_balancer()
        self._read_speculation()
        if self.role:
            self._drop("cache_transceiver_config")
        for key, value in self._config.items():
            self.arguments.left.append(
                Argument(CONFIG_KEY_PREFIX + key, key, [json.dumps(value, default=str, ensure_ascii=False)])
            )

    def _drop(self, section: str) -> None:
        self._config = {key: value for key, value in self._config.items() if key.partition(".")[0] != section}

    def _read_scheduling(self) -> None:
        for key, value in list(self._config.items()):
            section, _, name = key.partition(".")
            is_simulated = value in (None, {}, _SIMULATED_SCHEDULING.get(name))
            # A policy that is not modelled passes through, unless the user replaces it.
            is_replaced = key == CONFIG_KEYS["scheduler"] and "scheduler" in self.given
            if section == "scheduler_config" and (is_simulated or is_replaced):
                del self._config[key]

    def _read_graphs(self) -> None:
        if self._config.get("cuda_graph_config", True) is None:
            self.values["enforce_eager"] = True
            self._drop("cuda_graph_config")
        # Our limit on the graphs stands for padded ones.
        if self._config.get("cuda_graph_config.enable_padding"):
            self._key("cuda_graph_config.enable_padding")
            sizes = self._key("cuda_graph_config.batch_sizes")
            numbers = [size for size in as_list(sizes) if isinstance(size, int)]
            largest = max(numbers, default=self.profile.graphs.max_size)
            self.values["max_cudagraph_capture_size"] = self._key("cuda_graph_config.max_batch_size") or largest

    def _read_balancer(self) -> None:
        slots = self._config.get("moe_config.load_balancer.num_slots")
        if isinstance(slots, int) and (experts := self.model().experts):
            self.values |= {"enable_eplb": True, "num_redundant_experts": slots - experts.num_experts}
            for key in ("num_slots", "layer_updates_per_iter"):
                self._key(f"moe_config.load_balancer.{key}")

    def _read_speculation(self) -> None:
        config = {key.removeprefix("speculative_config."): value for key, value in self._config.items()}
        if kind := config.get("decoding_type"):
            drafts = config.get("num_nextn_predict_layers") or config.get("max_draft_len")
            if self.profile.release >= "1.3":
                drafts = config.get("max_draft_len") or drafts
            model = config.get("speculative_model") or config.get("speculative_model_dir")
            self.speculate(_METHODS.get(str(kind).lower(), kind), drafts, model)
        if "speculative_config" in self.values:
            self._drop("speculative_config")
