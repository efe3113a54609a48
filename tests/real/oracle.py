"""What transformers generates."""

import torch
from transformers import AutoModelForCausalLM, GenerationConfig


def greedy_tokens(model, prompts, count, adapter=None, **settings):
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        from peft import PeftModel

        oracle = PeftModel.from_pretrained(oracle, adapter).base_model.model
    # With no end-of-sequence token, every answer has the full length.
    oracle.generation_config = GenerationConfig(do_sample=False, max_new_tokens=count, pad_token_id=0, **settings)
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        answers.append(oracle.generate(ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist())
    return answers
