"""Files as AutoFormer saves them, and its forward pass on their tensors, in float64."""

import argparse

import torch
import torch.nn.functional as F

YAML = """\
SUPERNET:
  MLP_RATIO: 2.0
  NUM_HEADS: 3
  EMBED_DIM: 192
  DEPTH: 2
SEARCH_SPACE:
  MLP_RATIO:
    - 1.5
    - 2.0
  NUM_HEADS:
    - 1
    - 2
  DEPTH:
    - 1
    - 2
  EMBED_DIM:
    - 24
    - 40
RETRAIN:
  MLP_RATIO:
    - 2.0
    - 1.5
  NUM_HEADS:
    - 1
    - 2
  DEPTH: 2
  EMBED_DIM: 40
"""
OPTIONS = {"gp": True, "change_qkv": True, "relative_position": True, "max_relative_position": 14}
WIDTH, PATCH, GRID, CLASSES = 192, 4, 3, 5


def random_weights(relative=True, entries=30):
    layers = {"patch_embed_super.proj": (WIDTH, 3, PATCH, PATCH), "head": (CLASSES, WIDTH)}
    layers["norm"] = (WIDTH,)
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, GRID**2 + 1, WIDTH)}
    for block in ("blocks.0", "blocks.1"):
        layers |= {
            f"{block}.attn_layer_norm": (WIDTH,),
            f"{block}.ffn_layer_norm": (WIDTH,),
            f"{block}.attn.qkv": (3 * WIDTH, WIDTH),
            f"{block}.attn.proj": (WIDTH, WIDTH),
            f"{block}.fc1": (2 * WIDTH, WIDTH),
            f"{block}.fc2": (WIDTH, 2 * WIDTH),
        }
        for kind, axis in ("kv", "kh", "vv", "vh") if relative else ():
            shapes[f"{block}.attn.rel_pos_embed_{kind}.embeddings_table_{axis}"] = (entries, 64)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator) + name.endswith("norm.weight")
        for name, shape in shapes.items()
    }


def write(folder, weights=None, **options):
    weights = weights or random_weights(options.get("relative_position", True))
    stored = {"model": weights, "epoch": 3, "args": argparse.Namespace(**OPTIONS | options)}
    torch.save(stored, folder / "supernet.pth")
    (folder / "supernet.yaml").write_text(YAML)
    return folder / "supernet.pth", folder / "supernet.yaml"


def logits(weights, subnet, images, gp=True):
    w, width = {name: value.double() for name, value in weights.items()}, subnet.embed_dim

    def linear(x, name, outputs):
        return x @ w[f"{name}.weight"][:outputs, : x.shape[-1]].T + w[f"{name}.bias"][:outputs]

    def norm(x, name):
        return F.layer_norm(x, [width], w[f"{name}.weight"][:width], w[f"{name}.bias"][:width])

    def offsets(name):
        pairs = torch.zeros(GRID**2 + 1, GRID**2 + 1, 64, dtype=torch.float64)
        patch = torch.arange(GRID**2)
        for axis, place in (("v", patch // GRID), ("h", patch % GRID)):
            if (table := w.get(f"{name}.embeddings_table_{axis}")) is not None:
                pairs += table[F.pad(place[None] - place[:, None] + 15, (1, 0, 1, 0))]
        return pairs

    stem = [w[f"patch_embed_super.proj.{part}"][:width] for part in ("weight", "bias")]
    x = F.conv2d(images.double(), *stem, stride=PATCH).flatten(2).mT
    x = torch.cat([w["cls_token"][..., :width].expand(len(x), 1, -1), x], 1)
    x = x + w["pos_embed"][..., :width]
    for i, (heads, ratio) in enumerate(zip(subnet.num_heads, subnet.mlp_ratio, strict=True)):
        block, inner = f"blocks.{i}", 64 * heads
        tokens = norm(x, f"{block}.attn_layer_norm")
        q, k, v = (
            (
                tokens @ w[f"{block}.attn.qkv.weight"][part : 3 * inner : 3, :width].T
                + w[f"{block}.attn.qkv.bias"][part * inner : (part + 1) * inner]
            ).unflatten(2, (heads, 64))
            for part in range(3)
        )
        keys = k[:, None] + offsets(f"{block}.attn.rel_pos_embed_k")[:, :, None]
        values = v[:, None] + offsets(f"{block}.attn.rel_pos_embed_v")[:, :, None]
        shares = ((q[:, :, None] * keys).sum(-1, keepdim=True) / 8).softmax(2)
        x = x + linear((shares * values).sum(2).flatten(2), f"{block}.attn.proj", width)
        hidden = linear(norm(x, f"{block}.ffn_layer_norm"), f"{block}.fc1", int(width * ratio))
        x = x + linear(F.gelu(hidden), f"{block}.fc2", width)
    x = norm(x, "norm")
    return linear(x[:, 1:].mean(1) if gp else x[:, 0], "head", CLASSES)
