"""Token merging from the paper (Bolya et al., 2023), one image at a time, and a ViT on it."""

import torch
import torch.nn.functional as F


def merge(x, keys, sizes, prefix, count):
    """The new tokens and sizes, and how much a cosine may change before they do."""
    cosines = F.cosine_similarity(keys.double()[:, None], keys.double()[None], -1).tolist()
    a, b = ([t for t in range(prefix, len(x)) if t % 2 == parity] for parity in (0, 1))
    partners = {i: sorted(b, key=lambda j, i=i: -cosines[i][j]) for i in a}
    best = {i: cosines[i][partners[i][0]] for i in a}
    ranked = sorted(a, key=lambda i: -best[i])
    groups = {t: [t] for t in [*range(prefix), *sorted(ranked[count:]), *b]}
    gaps = [best[ranked[count - 1]] - best[i] for i in ranked[count:]]
    for i in ranked[:count]:
        groups[partners[i][0]].append(i)
        gaps += [best[i] - cosines[i][j] for j in partners[i][1:]]
    totals = torch.stack([sizes[group].sum() for group in groups.values()])
    sums = torch.stack([sizes[group] @ x[group] for group in groups.values()])
    return sums / totals[:, None], totals, min(gaps, default=2)


def attend(q, k, v, sizes):
    """On [..., heads, tokens, head_dim], with sizes of [..., tokens]."""
    scores = q @ k.mT / q.shape[-1] ** 0.5 + sizes.log()[..., None, None, :]
    return (scores.softmax(-1) @ v).transpose(-3, -2).flatten(-2)


def vit(model, image):
    """A model's logits in float64, and the least gap of its merges."""
    family, subnet, prefix = model.family, model.subnet, model.family.prefix_tokens
    w = {name: tensor.double() for name, tensor in model.state_dict().items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"].flatten(1).T + w[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)

    def mlp(x, name):
        return linear(F.gelu(linear(x, f"{name}.fc1")), f"{name}.fc2")

    def heads(x):
        return x.unflatten(-1, (-1, family.head_dim)).transpose(0, 1)

    patches = F.unfold(image.double(), family.patch_size, stride=family.patch_size).T
    x = linear(patches, "patch_embed.proj")
    x = (torch.cat([w["cls_token"][0], x]) if prefix else x) + w["pos_embed"][0]
    sizes, gap = x.new_ones(len(x)), 2
    for number, wanted in enumerate(subnet.merged_tokens):
        block = f"blocks.{number}"
        if subnet.num_heads[number]:
            qkv = heads(linear(norm(x, f"{block}.norm1"), f"{block}.attn.qkv"))
            q, k, v = qkv[0::3], qkv[1::3], qkv[2::3]
            if family.qk_norm:
                q, k = norm(q, f"{block}.attn.q_norm"), norm(k, f"{block}.attn.k_norm")
            x, keys = x + linear(attend(q, k, v, sizes), f"{block}.attn.proj"), k.mean(0)
        else:
            x = x + w[f"{block}.attn.proj.bias"]
            keys = x[:, : family.head_dim]
        if count := min(wanted, (len(x) - prefix) // 2):
            x, sizes, own_gap = merge(x, keys, sizes, prefix, count)
            gap = min(gap, own_gap)
        if subnet.mlp_channels[number]:
            x = x + mlp(norm(x, f"{block}.norm2"), f"{block}.mlp")
        else:
            x = x + w[f"{block}.mlp.fc2.bias"]

    normed, shares = norm(x, "norm"), sizes[prefix:] / sizes[prefix:].sum()
    if family.pool == "attention":
        k, v = (heads(linear(normed[prefix:], f"attn_pool.{part}")) for part in "kv")
        y = linear(attend(heads(w["attn_pool.query"][0]), k, v, sizes[prefix:]), "attn_pool.proj")
        return linear(y + mlp(norm(y, "attn_pool.norm"), "attn_pool.mlp"), "head")[0], gap
    mean = norm(shares @ x[prefix:], "norm") if family.fc_norm else shares @ normed[prefix:]
    pooled = {"cls": normed[0], "mean": mean}
    return linear(torch.cat([pooled[name] for name in family.pool.split("_")]), "head"), gap
