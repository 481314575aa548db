data: data
device: cpu
pretrained: weights
space: {num_heads: [1, 2], mlp_ratio: [1, 2]}
budget: {params: 1M}
explore: {iterations: 0}
train: {epochs: 2, batch_size: 32, lr: 1e-2}
search: {generations: 1, population: 3}
retrain: {epochs: 15, batch_size: 32, lr: 2e-2}
evaluate: {dtype: fp32}
