# sensible.yaml with a start space that is far too narrow. Its centre has 12k parameters.
family: {name: vit, image_size: 12, patch_size: 4, head_dim: 8, pool: mean}
space: {embed_dim: [4, 8, 12], depth: [4, 5, 6], num_heads: [5, 6, 7], mlp_ratio: [3, 4, 5]}
budget: {params: 25k}
explore: {iterations: 3, samples: 40, survey: 0}
train: {epochs: 4, batch_size: 256, lr: 2e-2}
search: {generations: 10, population: 30, parents: 6}
retrain: {epochs: 5, batch_size: 256, lr: 2e-2}
