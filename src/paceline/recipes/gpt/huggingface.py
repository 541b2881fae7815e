"""GPT-2's weights from and to Hugging Face's layout, which stores each block's four matrices transposed."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from paceline.core.errors import UserError
from paceline.core.files import write_json
from paceline.core.hub import model_file
from paceline.recipes.gpt.config import GptConfig
from paceline.recipes.gpt.gpt2 import Gpt2

_TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


@torch.no_grad()
def load_gpt2(model: Gpt2, source: str) -> None:
    missing = dict(model.transformer.named_parameters())
    for file in _weight_files(source):
        try:
            weights = safe_open(file, "pt")
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Download it again.") from None
        for stored in weights.keys():  # noqa: SIM118
            name = stored.removeprefix("transformer.")
            if name not in missing:
                continue  # the attention masks that older files hold, and the tied output layer
            tensor = weights.get_tensor(stored)
            tensor = tensor.T if name.endswith(_TRANSPOSED) else tensor
            tensor = tensor[: model.context] if name == "wpe.weight" else tensor  # a shorter context is fine
            if tensor.shape != missing[name].shape:
                raise UserError(
                    f"{name} is {list(tensor.shape)} in {source} and {list(missing[name].shape)} here."
                    " Leave out the flags that change the model's shape."
                )
            missing.pop(name).copy_(tensor)
    if missing:
        raise UserError(f"{source} has no {next(iter(missing))}. Leave out the flags that change the model's shape.")


def _weight_files(source: str) -> list[Path]:
    if whole := model_file(source, "model.safetensors"):
        return [whole]
    if index := model_file(source, "model.safetensors.index.json"):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [file for name in names if (file := model_file(source, name))]
    raise UserError(f"{source} has no model.safetensors. Load it with transformers and call save_pretrained().")


def export_gpt2(model: Gpt2, config: GptConfig, end_id: int | None, folder: Path) -> None:
    weights = {
        name: (weight.T if name.endswith(_TRANSPOSED) else weight).detach().contiguous()
        for name, weight in model.named_parameters()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    theirs = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": model.lm_head.out_features,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end_id),
    }
    write_json(folder / "config.json", theirs)
