"""How many digits the arithmetic keeps. Weights, losses and statistics are always float32."""

import torch
from torch import nn

from asyncrl.models.encoders import Image


def set_precision(networks: nn.Module, precision: str) -> None:
    """Only a CNN over pictures does enough arithmetic to gain from bfloat16."""
    # torch's own default is TF32 for cuDNN's convolutions and recurrent layers.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "float32"
    for module in networks.modules():
        if isinstance(module, Image):
            module.in_bfloat16 = module.is_picture and precision == "bfloat16"
