"""From `--model` to a model that is ready to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.backends import select_backend
from testbed.kernels.interface import KernelBackend
from testbed.models.catalog import QUANTIZATION_FILES, fetch_optional_file, find_config
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError, ModelConfig, parse_config, read_config, read_generation_config
from testbed.real.models.decoder import Model
from testbed.real.models.products import choose_products
from testbed.real.models.quantizing import (
    check_format_name,
    checkpoint_source,
    choose_quantization,
    quantizes_embeddings,
    quantizing_source,
)
from testbed.real.models.shard import Shard
from testbed.real.models.stored_names import refuse_stored_quantization, stored_name, under_llama_names
from testbed.real.models.weights import Weights, arrange, random_source
from testbed.real.models.widening import dequantizing_source, with_widening
from testbed.serving.hub import download
from testbed.serving.tokenizer import TOKENIZER_FILES, find_tokenizer

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Many repositories also hold the same weights in other formats.
_NEEDED_FILES = [
    "config.json",
    "generation_config.json",
    *QUANTIZATION_FILES,
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    *TOKENIZER_FILES,
]


class _DelayedProgressBar(tqdm):
    """A progress bar that shows only if a download takes a while, and so not when every file is at hand."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


def locate(model: str, check: Callable[[ModelConfig], object] = id) -> Path:
    """Returns the local folder of `model`: a folder, the config.json in one, or a hub id, fetched if need be.

    Raises InputError if the model cannot be had, is damaged, or is of a kind that the engine does not run.
    `check` may refuse its config, before the weights are fetched.
    """
    with _blaming_model(model):
        path = Path(model).expanduser()
        if path.is_file() and path.name != "config.json":
            raise CheckpointError("give the model's folder, or the config.json in it.")
        if path.is_file():
            folder = path.parent
        elif model and path.is_dir():
            folder = path
        else:
            folder = _download(model, check)
        config = read_config(folder)
        Checkpoint(folder).refuse_unused_tensors(config)
    return folder


def find_model(settings: Settings, check: Callable[[ModelConfig], object] = id) -> tuple[ModelConfig, Path | None]:
    """Returns the model's config and its folder, which a model on random weights need not have.

    Raises InputError. `check` may refuse the config, before the weights are fetched.
    """
    check_format_name(settings.quantization)

    def check_config(config: ModelConfig) -> None:
        refuse_stored_quantization(config)
        _check_longrope_length(settings, config)
        choose_quantization(settings, config)
        check(config)

    if settings.load_format == "dummy":
        path = Path(settings.model)
        with _blaming_model(settings.model):
            config = parse_config(find_config(settings.model), read_generation_config(path))
            check_config(config)
            config = with_widening(config, settings, None)
        return config, path if path.is_dir() else None

    folder = locate(settings.model, check_config)
    with _blaming_model(settings.model):
        config = read_config(folder)
        check_config(config)
        checkpoint = Checkpoint(folder)
        # As in transformers, a stored head wins over a claim of tying.
        if "lm_head.weight" in checkpoint:
            config = replace(config, tie_word_embeddings=False)
        config = with_widening(config, settings, checkpoint)
    return config, folder


def _check_longrope_length(settings: Settings, config: ModelConfig) -> None:
    limit = config.max_position_embeddings
    if config.has_longrope and (settings.max_model_len or 0) > limit:
        raise CheckpointError(
            f"--max-model-len {settings.max_model_len} needs LongRoPE's long factors, which the real engine lacks. "
            f"Lower it to {limit} (original_max_position_embeddings)."
        )


def with_tokenizer_eos(config: ModelConfig, settings: Settings, folder: Path | None) -> ModelConfig:
    """Adds the tokenizer's end-of-sequence token to the config's. As in vLLM, it always ends an answer."""
    # Beside a trace, --tokenizer is for the trace's text.
    source = settings.tokenizer if settings.tokenizer and not settings.trace else folder
    # A load of token ids needs no tokenizer, and whatever does need it reports a damaged one.
    with suppress(InputError):
        tokenizer = find_tokenizer(str(source)) if source else None
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            return replace(config, eos_token_ids=tuple(sorted({*config.eos_token_ids, tokenizer.eos_token_id})))
    return config


def load_model(settings: Settings, device: torch.device) -> tuple[Model, Path | None]:
    """Returns the whole model on one device, and its folder. Raises InputError."""
    config, folder = find_model(settings)
    weights, ops = load_weights(settings, Shard(config), folder, device)
    return Model(config, weights, ops, settings.enforce_eager, settings.kv_cache_dtype), folder


def load_weights(
    settings: Settings, shard: Shard, folder: Path | None, device: torch.device
) -> tuple[Weights, KernelBackend]:
    """Loads a shard of the model that `find_model` gave, and returns it with its kernels. Raises InputError."""
    ops = select_backend(device, settings.attention_backend)
    config = shard.config
    with _blaming_model(settings.model):
        quantized = None
        if folder and settings.load_format != "dummy":
            checkpoint = Checkpoint(folder)
            embedding_name = stored_name(config, checkpoint, "model.embed_tokens.weight")
            dtype = _dtype(settings.dtype, config.checkpoint_dtype or checkpoint.dtype_of(embedding_name))
            source = shard.source(under_llama_names(shard.whole, checkpoint, checkpoint.read))
            if stored := config.quant_config:
                source = shard.source(dequantizing_source(checkpoint, stored))
                if stored.loaded_as:
                    quantized = shard.quantized_source(checkpoint_source(checkpoint, stored, dtype))
        else:
            dtype = _dtype(settings.dtype, config.checkpoint_dtype or torch.bfloat16)
            source = random_source(device, dtype, settings.seed)
        if quantized is None and (quant_config := choose_quantization(settings, config)):
            quantized = quantizing_source(source, quant_config, dtype, device)
        weights = arrange(config, source, ops, dtype, device, quantized, quantizes_embeddings(settings, config))
    return weights, choose_products(settings, config, weights, ops)


def _dtype(name: str, stored: torch.dtype) -> torch.dtype:
    """Resolves `--dtype`. Its auto is the checkpoint's type, if the engine has that."""
    if name in _DTYPES:
        return _DTYPES[name]
    if stored in _DTYPES.values():
        return stored
    return torch.float32


def _download(repo_id: str, check: Callable[[ModelConfig], object]) -> Path:
    """Downloads a model and returns its folder. When the hub is out of reach, the local cache stands in."""
    try:
        # The configs come first, so that an unsupported model costs no gigabytes.
        folder = Path(huggingface_hub.hf_hub_download(repo_id, "config.json")).parent
        for name in QUANTIZATION_FILES:
            fetch_optional_file(repo_id, name)
        check(read_config(folder))
        return download(repo_id, _NEEDED_FILES, tqdm_class=_DelayedProgressBar)
    except hub_errors.GatedRepoError as error:
        raise CheckpointError(
            f"this model is gated. Ask for access at huggingface.co/{repo_id}, then run `hf auth login`."
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise CheckpointError(
            "there is no such folder, and no such model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except hub_errors.LocalEntryNotFoundError as error:
        raise CheckpointError(
            "there is no such folder or cached model, and the Hugging Face hub did not supply it. "
            "Check the spelling, the network and HF_HUB_OFFLINE."
        ) from error
    except hub_errors.EntryNotFoundError as error:
        raise CheckpointError("this repository has no config.json. Use a transformers checkpoint.") from error
    except InputError:
        raise
    except Exception as error:  # Transfers fail with the types of whichever HTTP client the hub library has.
        raise CheckpointError(f"the download failed: {' '.join(str(error).split())}") from error


@contextmanager
def _blaming_model(model: str) -> Iterator[None]:
    """Turns a `CheckpointError` into an `InputError` that names the model."""
    try:
        yield
    except CheckpointError as error:
        raise InputError(f"--model {model}: {error}") from error
