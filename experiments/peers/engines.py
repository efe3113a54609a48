"""One engine of `engine_speed.py`, in a process and perhaps an environment of its own.

Its arguments are the engine, the model's folder and the type to run it in.
For each line of JSON on standard input it runs that load greedily, and answers with the seconds that it took.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from probes import stream_for_answers

# Takes prompts and the length of their answers, and says whether it could run them.
Generate = Callable[[list[list[int]], int], bool]
THREADS = len(os.sched_getaffinity(0))
MAX_MODEL_LEN = 2048
# llama.cpp sets aside each request's KV ahead of time. In a batch, a longer request fails.
_BATCHED_REQUEST_LEN = 512


class _Token(NamedTuple):
    """An entry of llama.cpp's batch."""

    request: int
    position: int
    token_id: int
    needs_logits: bool


def _like_vllm(package: Any, folder: str, dtype: str, **settings: Any) -> Generate:
    llm = package.LLM(folder, dtype=dtype, enable_prefix_caching=False, max_model_len=MAX_MODEL_LEN, **settings)

    def generate(prompts: list[list[int]], count: int) -> bool:
        params = package.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return all(len(output.outputs[0].token_ids) == count for output in outputs)

    return generate


def testbed(folder: str, dtype: str) -> Generate:
    import testbed

    return _like_vllm(testbed, folder, dtype, device="cpu")


def vllm(folder: str, dtype: str) -> Generate:
    import vllm

    return _like_vllm(vllm, folder, dtype, distributed_executor_backend="uni")


def transformers(folder: str, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def generate(prompts: list[list[int]], count: int) -> bool:
        model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=count, pad_token_id=0)
        ids = torch.tensor(prompts)
        return model.generate(ids, attention_mask=torch.ones_like(ids)).shape[1] == len(prompts[0]) + count

    return generate


def _write_gguf(folder: Path, path: Path, dtype: str) -> None:
    """Writes the same matrices in that type, in the checkpoint's order of rows, which costs the same."""
    import gguf
    import numpy as np

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(MAX_MODEL_LEN)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    for name, tensor in json.loads(stored[8:start]).items():
        if name != "__metadata__":
            low, high = tensor["data_offsets"]
            bits = np.frombuffer(stored[start + low : start + high], np.uint16).reshape(tensor["shape"])
            name = names.get_name(name, try_suffixes=[".weight"])
            values = (bits.astype(np.uint32) << 16).view(np.float32)
            if bits.ndim == 1:
                writer.add_tensor(name, values)
            elif dtype == "bfloat16":
                writer.add_tensor(name, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, values.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(folder: str, dtype: str) -> Generate:
    """Loads llama.cpp, which computes the logits of each request's next token, and does not sample."""
    import llama_cpp as api

    api.llama_backend_init()
    with tempfile.TemporaryDirectory() as scratch:
        _write_gguf(Path(folder), path := Path(scratch, "model.gguf"), dtype)
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    batch = api.llama_batch_init(MAX_MODEL_LEN, 0, 1)

    @cache
    def context_for(requests: int) -> Any:
        params = api.llama_context_default_params()
        params.n_ctx = max(MAX_MODEL_LEN, requests * _BATCHED_REQUEST_LEN)
        params.n_seq_max = requests
        params.n_threads = THREADS
        params.n_threads_batch = THREADS
        return api.llama_init_from_model(model, params)

    def step(context: Any, tokens: list[_Token]) -> bool:
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index] = token.token_id
            batch.pos[index] = token.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = token.request
            batch.logits[index] = token.needs_logits
        return api.llama_decode(context, batch) == 0

    def generate(prompts: list[list[int]], count: int) -> bool:
        context = context_for(len(prompts))
        api.llama_memory_clear(api.llama_get_memory(context), False)
        prompt_tokens = [
            _Token(request, position, token_id, position == len(prompt) - 1)
            for request, prompt in enumerate(prompts)
            for position, token_id in enumerate(prompt)
        ]
        steps = [prompt_tokens[start : start + MAX_MODEL_LEN] for start in range(0, len(prompt_tokens), MAX_MODEL_LEN)]
        steps += [
            [_Token(request, len(prompt) + done, prompt[0], True) for request, prompt in enumerate(prompts)]
            for done in range(count - 1)
        ]
        return all(step(context, tokens) for tokens in steps)

    return generate


if __name__ == "__main__":
    answers = stream_for_answers()
    loaders = {loader.__name__: loader for loader in (testbed, vllm, transformers, llama_cpp)}
    engine = loaders[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        began_s = time.perf_counter()
        ran = engine(*json.loads(line))
        print(json.dumps(time.perf_counter() - began_s if ran else None), file=answers, flush=True)
