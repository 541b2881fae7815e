"""Projectors in front of a Hugging Face causal language model. Each (pooled) frame becomes one of its tokens."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from paceline.core.errors import UserError, require
from paceline.data.text.tokens import PADDING
from paceline.recipes.pretrained import load_pretrained, transformers
from paceline.recipes.sign.config import SCRATCH, SignConfig
from paceline.recipes.sign.samples import Batch


def language_model(config: SignConfig, vocabulary: int) -> Any:
    library = transformers()
    if config.llm == SCRATCH:
        shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
        return library.LlamaForCausalLM(library.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **shape))
    options: dict[str, Any] = {"dtype": torch.bfloat16 if config.bits == 16 else torch.float32}
    if not torch.cuda.is_available():
        options["attn_implementation"] = "eager"  # on a CPU, torch's fused kernel has a slow backward in 16 bits
    if config.bits == 4:
        require("bitsandbytes", "--bits 4")
        options["quantization_config"] = library.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        options["device_map"] = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    model = load_pretrained(library.AutoModelForCausalLM, config.llm or "", "--llm", **options).requires_grad_(False)
    for module in model.modules():
        # bitsandbytes would repack a CPU's weights at the first validation, into a form that can't train.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if config.stage == 1:
        return model
    peft = require("peft", "--stage 2")
    sizes: dict[str, Any] = {
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
    }
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes))


def projector(kind: str, inputs: int, width: int) -> nn.Module:
    """With Sign_LLaVA's names for the kinds, and for their tensors."""
    if kind == "identity":
        if inputs != width:
            raise UserError(f"--projector identity needs features {width} wide, not {inputs}. Use linear.")
        return nn.Identity()
    if kind == "linear":
        return nn.Linear(inputs, width)
    more = (layer for _ in range(int(kind[3]) - 1) for layer in (nn.GELU(), nn.Linear(width, width)))
    return nn.Sequential(nn.Linear(inputs, width), *more)


class SignModel(nn.Module):
    def __init__(self, config: SignConfig, widths: dict[str, int], vocabulary: int) -> None:
        super().__init__()
        self.llm = language_model(config, vocabulary)
        table = self.llm.get_input_embeddings().weight
        self.projectors = nn.ModuleDict(
            {
                f"{name.replace('.', '_')}_projector": projector(config.projector, config.stack * width, table.size(1))
                for name, width in widths.items()
            }
        )
        # Where a stream starts and ends. They are vectors of our own, so the model's vocabulary stays as it is.
        size = float(table[:1000].detach().float().norm(dim=1).mean()) / math.sqrt(table.size(1))
        self.markers = nn.Parameter(torch.randn(2, table.size(1)) * size)
        self._accepts = set(
            inspect.signature(getattr(self.llm, "get_base_model", lambda: self.llm)().forward).parameters
        )
        self.train()

    def embed(self, batch: Batch) -> Tensor:
        words = self.llm.get_input_embeddings()(batch.tokens.clamp_min(0))
        projected = (project(frames) for project, frames in zip(self.projectors.values(), batch.streams, strict=True))
        rows = torch.cat([part.to(words.dtype) for part in (self.markers, *projected)])
        return torch.where(
            batch.tokens[:, :, None] < 0, nn.functional.embedding((-1 - batch.tokens).clamp_min(0), rows), words
        )

    def forward(self, batch: Batch) -> Tensor:
        """The logits for `batch.targets`."""
        real, answer = batch.real[:, :-1], batch.targets.size(1)
        optional = {"position_ids": (real.cumsum(1) - 1).clamp_min(0), "logits_to_keep": answer}
        optional = {name: value for name, value in optional.items() if name in self._accepts}
        output = self.llm(inputs_embeds=self.embed(batch)[:, :-1], attention_mask=real, use_cache=False, **optional)
        return output.logits[:, -answer:].float()

    def generate(self, batch: Batch, beam: int, most: int, end: int) -> list[list[int]]:
        """The likeliest answers, without their end token."""
        # Turning each row by its answer's length takes the answer off the end, and leaves the questions aligned.
        lengths = (batch.targets != PADDING).sum(1, keepdim=True)
        places = torch.arange(batch.tokens.size(1), device=lengths.device) - lengths
        real = batch.real.gather(1, places.clamp_min(0)) * (places >= 0)
        questions = self.embed(batch._replace(tokens=batch.tokens.gather(1, places.clamp_min(0))))
        used = int(real.sum(1).max())
        settings: dict[str, Any] = {"num_beams": beam, "max_new_tokens": most, "eos_token_id": end, "pad_token_id": end}
        settings |= {"do_sample": False, "repetition_penalty": 1.0}
        answers = self.llm.generate(inputs_embeds=questions[:, -used:], attention_mask=real[:, -used:], **settings)
        return [ids[: ids.index(end)] if end in ids else ids for ids in answers.tolist()]
