"""Distils Medusa's heads and an EAGLE layer for SmolLM2-135M-Instruct from its own answers, on a CPU.

    python experiments/benchmarks/distil_heads.py FOLDER

It writes FOLDER/medusa and FOLDER/eagle in the published layouts, and takes about five minutes on two cores.
Published heads have seen a thousand times the text, so these show that drafting works, and not how well it can.
"""

import copy
import json
import sys
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

import testbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = 3
LENGTH = 128
BATCH = 4
ASKS = (
    "Explain {} to a child.",
    "Write a short essay about {}.",
    "List five facts about {}.",
    "Why should anyone care about {}?",
    "Tell a story that involves {}.",
    "What are common mistakes about {}?",
    "Give me advice on {}.",
    "Describe the history of {}.",
)
TOPICS = (
    "rivers, bread, chess, electricity, friendship, gardening, computers, sleep, music, money, trains, weather, "
    "volcanoes, reading, exercise, democracy, painting, the moon, bees, cooking, travel, mathematics, medicine, "
    "language, football, forests, the internet, photography, farming, bridges, dogs, the ocean, teaching, coffee, "
    "programming, cities, memory, vaccines, films, climate"
)


def answers() -> Tensor:
    """Returns each prompt with its answer, `[conversations, LENGTH]`."""
    chats = [[{"role": "user", "content": ask.format(topic)}] for ask, topic in product(ASKS, TOPICS.split(", "))]
    params = testbed.SamplingParams(temperature=0.5, top_k=10, max_tokens=LENGTH - 32, ignore_eos=True)
    outputs = testbed.LLM(MODEL).chat(chats, params)
    return torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids][:LENGTH] for output in outputs])


def train(parameters: Iterable[Tensor], loss_of: Callable[[Tensor], Tensor], count: int, epochs: int) -> None:
    batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(BATCH)]
    optimiser = torch.optim.AdamW(parameters := list(parameters), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, len(batches), pct_start=0.1)
    for rows in batches:
        optimiser.zero_grad()
        (loss := loss_of(rows)).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
    print(f"The last loss was {loss.item():.2f}.", flush=True)


class Teacher:
    """Holds the model's answers and states. Training leaves out the tokens that it never chose: nearly all."""

    @torch.no_grad()
    def __init__(self) -> None:
        self.tokens = answers()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.model.requires_grad_(False)
        self.states = torch.cat([self.model.model(batch).last_hidden_state for batch in self.tokens.split(16)])
        self.chosen, self.labels = self.tokens.unique(return_inverse=True)
        self.head = self.model.lm_head.weight[self.chosen]

    def loss(self, guesses: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(guesses, self.head).flatten(0, 1), labels.flatten())


def medusa(teacher: Teacher) -> tuple[dict[str, Tensor], dict[str, object]]:
    hidden = teacher.states.shape[-1]
    tensors = {}
    layers = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(HEADS))

    def loss_of(rows: Tensor) -> Tensor:
        states = teacher.states[rows]
        labels = teacher.labels[rows]
        guesses = (states + functional.silu(layer(states)) for layer in layers)
        return sum(teacher.loss(guess[:, :-ahead], labels[:, ahead:]) for ahead, guess in enumerate(guesses, 2)) / HEADS

    train(layers.parameters(), loss_of, len(teacher.tokens), epochs=5)
    # The others get the mean of those tokens' rows, and so never have the highest logit.
    head = teacher.head.mean(dim=0).expand_as(teacher.model.lm_head.weight).index_copy(0, teacher.chosen, teacher.head)
    for index, layer in enumerate(layers):
        tensors |= {f"{index}.0.linear.{name}": tensor for name, tensor in layer.state_dict().items()}
        tensors[f"{index}.1.weight"] = head
    return tensors, {"medusa_num_heads": HEADS, "medusa_num_layers": 1}


def eagle(teacher: Teacher) -> tuple[dict[str, Tensor], dict[str, object]]:
    config = copy.deepcopy(teacher.model.config)
    config.num_hidden_layers = 1
    draft_model = type(teacher.model.model)(config)
    embed = teacher.model.model.embed_tokens
    draft_model.embed_tokens = draft_model.norm = draft_model.layers[0].input_layernorm = nn.Identity()
    draft_model.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    # Embeddings are much smaller than states. This scale goes into the weights at the end.
    scale = teacher.states.std() / embed(teacher.chosen).std()

    def loss_of(rows: Tensor) -> Tensor:
        states = teacher.states[rows]
        embedded = embed(teacher.tokens[rows, 1:-1]) * scale
        joined = draft_model.fc(torch.cat([embedded, states[:, :-2]], dim=-1))
        guesses = draft_model(inputs_embeds=joined, use_cache=False).last_hidden_state
        miss = functional.smooth_l1_loss(guesses, states[:, 1:-1])
        return miss + 0.1 * teacher.loss(guesses, teacher.labels[rows, 2:])

    train(draft_model.parameters(), loss_of, len(teacher.tokens), epochs=8)
    draft_model.fc.weight.data[:, : config.hidden_size] *= scale
    return draft_model.state_dict(), json.loads(config.to_json_string())


def distil(folder: Path) -> None:
    torch.manual_seed(0)
    teacher = Teacher()
    for method in (medusa, eagle):
        tensors, config = method(teacher)
        (target := folder / method.__name__).mkdir(parents=True, exist_ok=True)
        save_file(
            {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}, target / "model.safetensors"
        )
        (target / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    distil(Path(sys.argv[1]))
