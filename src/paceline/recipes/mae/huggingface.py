"""The model's weights from and to the layout of transformers' `ViTMAEForPreTraining`."""

import re
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from paceline.core.errors import UserError
from paceline.core.files import write_json
from paceline.recipes.images.pixels import IMAGENET
from paceline.recipes.mae.config import THEIRS
from paceline.recipes.mae.model import MaskedAutoencoder
from paceline.recipes.pretrained import copy_weight, stored_tensors

# From our names to those in the published files, which every version of transformers reads.
_RENAMED = {
    r"^cls_token": "vit.embeddings.cls_token",
    r"^pos_embed": "vit.embeddings.position_embeddings",
    r"^patch_embed\.proj": "vit.embeddings.patch_embeddings.projection",
    r"^blocks": "vit.encoder.layer",
    r"^norm": "vit.layernorm",
    r"^decoder_blocks": "decoder_layers",
    r"^(mask_token|decoder_)": r"decoder.\1",
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"attn\.proj": "attention.output.dense",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
# What transformers 5 may write in their place.
_LATER = {
    "vit.layers": "vit.encoder.layer",
    "decoder_encoder.layer": "decoder_layers",
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def _their_tensors(model: MaskedAutoencoder) -> Iterator[tuple[str, Tensor]]:
    """Views of our weights, under their names."""
    for name, weight in model.state_dict().items():
        for pattern, theirs in _RENAMED.items():
            name = re.sub(pattern, theirs, name)
        if "attn.qkv" not in name:
            yield name, weight
            continue
        for part, third in zip(("query", "key", "value"), weight.chunk(3), strict=True):
            yield name.replace("attn.qkv", f"attention.attention.{part}"), third


def load_vit_mae(model: MaskedAutoencoder, source: str) -> None:
    missing = dict(_their_tensors(model))
    for name, tensor in stored_tensors(source):
        for later, published in _LATER.items():
            name = name.replace(later, published)
        if name not in missing:
            raise UserError(
                f"{source} has {name}, which this model lacks. Give a ViTMAEForPreTraining, and leave out the flags"
                " that change the model's shape."
            )
        copy_weight(missing.pop(name), tensor, name, source)
    if missing:
        raise UserError(f"{source} has no {next(iter(missing))}. Leave out the flags that change the model's shape.")


def export_vit_mae(model: MaskedAutoencoder, folder: Path) -> None:
    config = model.config
    save_file(
        {name: weight.clone() for name, weight in _their_tensors(model)}, folder / "model.safetensors", {"format": "pt"}
    )
    theirs = {
        "model_type": "vit_mae",
        "architectures": ["ViTMAEForPreTraining"],
        "image_size": config.image_size if len(set(config.shape)) == 1 else config.shape,
        **{name: getattr(config, ours) for ours, (name, _) in THEIRS.items()},
        "intermediate_size": round(config.mlp_ratio * config.width),
        "decoder_intermediate_size": round(config.mlp_ratio * config.decoder_width),
    }
    write_json(folder / "config.json", theirs)
    processor = {"image_processor_type": "ViTImageProcessor", "image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    size = dict(zip(("height", "width"), config.shape, strict=True))
    write_json(folder / "preprocessor_config.json", processor | {"size": size, "resample": 3})
