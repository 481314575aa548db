# A ViT of plain patches, which the tests of configs edit. They name its lines
# by number.
family: {name: vit, image_size: 32, patch_size: 8, head_dim: 16}
space: {embed_dim: [48, 64, 80], depth: [2, 3, 4], num_heads: [2, 3, 4], mlp_ratio: [1, 2, 3]}
budget: {params: 150k}
explore: {method: s4, iterations: 3, samples: 100}
train: {epochs: 6}
search: {generations: 20, population: 50}
retrain: {epochs: 12}
