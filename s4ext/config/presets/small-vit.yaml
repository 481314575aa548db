# A small search of AutoFormer's ViT, for two cores.
data: builtin:demo
family: {name: vit, image_size: 28, patch_size: 7, head_dim: 16, relative_position: true, pool: mean}
space: {embed_dim: [32, 48, 64], depth: [2, 3, 4], num_heads: [2, 3, 4], mlp_ratio: [1, 2, 3]}
budget: {params: 82k}
explore: {method: s4, iterations: 3, samples: 100}
train: {min_epochs: 4, min_steps: 240}
search: {generations: 10, population: 30}
retrain: {min_epochs: 10}
