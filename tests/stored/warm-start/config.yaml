data: data.npz
device: cpu
family: {name: vit, image_size: 4, patch_size: 2, head_dim: 4}
space: {embed_dim: [4, 8], depth: 1, num_heads: 1, mlp_ratio: 1}
budget: {params: 1500}
explore: {iterations: 1, samples: 4, survey: 3, warm_start: true, warm_epochs: 2}
train: {epochs: 3, batch_size: 16, lr: 3e-2}
search: {generations: 1, population: 3}
retrain: {epochs: 3, batch_size: 16, lr: 1e-2, finetune: true}
evaluate: {dtype: fp32}
