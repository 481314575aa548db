# A start space of usual proportions, whose centre of 22k parameters is just within the budget.
# The scale is what one processor core trains in under a minute.
family: {name: vit, image_size: 12, patch_size: 4, head_dim: 8, pool: mean}
space: {embed_dim: [24, 32, 40], depth: [2, 3, 4], num_heads: [2, 3, 4], mlp_ratio: [1, 1.5, 2]}
budget: {params: 25k}
explore: {iterations: 3, samples: 40, survey: 0}
train: {epochs: 4, batch_size: 256, lr: 2e-2}
search: {generations: 10, population: 30, parents: 6}
retrain: {epochs: 5, batch_size: 256, lr: 2e-2}
