"""Ports a segmentation head from torch to JAX, in torch's own axis order, and compares the two.

pip install torch
python examples/port_torch_head.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn.functional import interpolate

from fusion_rules import explain, optimize
from jaxops.conventions import torch_interpolate


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduce = nn.Sequential(nn.Conv2d(64, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
        self.mix = nn.Sequential(nn.Conv2d(48, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
        self.classify = nn.Conv2d(32, 21, 1)

    def forward(self, deep, shallow):
        x = interpolate(self.reduce(deep), shallow.shape[-2:], mode="bilinear", align_corners=True)
        x = self.classify(self.mix(torch.cat([x, shallow], dim=1)))
        return interpolate(x, scale_factor=4, mode="bilinear", align_corners=False)


def head(weights, deep, shallow):
    """`Head.forward` in evaluation mode. `weights` is its state dict."""

    def conv(name, x, padding=0):
        # lax.conv has torch's order of axes. Its "SAME" pads otherwise than torch at a stride above 1.
        return jax.lax.conv(x, weights[f"{name}.weight"], (1, 1), [(padding, padding)] * 2)

    def block(name, x, padding=0):
        mean, variance, scale, shift = (
            weights[f"{name}.1.{part}"][:, None, None]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        return jax.nn.relu((conv(f"{name}.0", x, padding) - mean) / jnp.sqrt(variance + 1e-5) * scale + shift)

    x = torch_interpolate(block("reduce", deep), shallow.shape[-2:], mode="bilinear", align_corners=True)
    x = block("mix", jnp.concatenate([x, shallow], axis=1), padding=1)
    x = conv("classify", x) + weights["classify.bias"][:, None, None]
    return torch_interpolate(x, scale_factor=4, mode="bilinear", align_corners=False)


def main():
    torch.manual_seed(0)
    model, inputs = Head(), (torch.randn(2, 64, 9, 9), torch.randn(2, 16, 33, 33))
    with torch.no_grad():
        model(*inputs)  # In place of training, this gives the batch norms some statistics.
        expected = model.eval()(*inputs).numpy()

    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    ported = functools.partial(head, weights)  # Bound weights are packed once.
    arrays = [tensor.numpy() for tensor in inputs]
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise multiply in tf32.
        logits = jax.jit(optimize(ported))(*arrays)

    print(explain(ported, *arrays))
    print(f"\nLabels equal to torch's: {np.mean(logits.argmax(1) == expected.argmax(1)):.2%}")
    print(f"Largest difference in a logit: {abs(logits - expected).max():.1e}")


if __name__ == "__main__":
    main()
