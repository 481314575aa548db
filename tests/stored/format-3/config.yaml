data: data.npz
device: cpu
family: {name: vit, image_size: 4, patch_size: 2, head_dim: 4}
space: {embed_dim: [4, 8], depth: [1, 2], num_heads: [1, 2], mlp_ratio: 1}
budget: {params: 900}
explore: {iterations: 1, samples: 2, survey: 3}
train: {epochs: 3, batch_size: 16, lr: 3e-2}
search: {generations: 1, population: 3}
retrain: {epochs: 3, batch_size: 16, lr: 3e-2}
evaluate: {dtype: fp32}
