# sensible.yaml with a start space that is too wide and too shallow. Its centre has 24k parameters.
family: {name: vit, image_size: 12, patch_size: 4, head_dim: 8, pool: mean}
space: {embed_dim: [56, 64, 72], depth: [1, 2], num_heads: [2, 3, 4], mlp_ratio: [1, 1.5, 2]}
budget: {params: 25k}
explore: {iterations: 3, samples: 40, survey: 0}
train: {epochs: 4, batch_size: 256, lr: 2e-2}
search: {generations: 10, population: 30, parents: 6}
retrain: {epochs: 5, batch_size: 256, lr: 2e-2}
