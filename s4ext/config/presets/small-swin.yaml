# A small Swin search, for two cores.
data: builtin:demo
family: {name: swin, image_size: 32, num_heads: [1, 2, 4, 4], window_size: 4}
space: {embed_dim: [8, 12, 16], depth: [2, 3, 4], mlp_ratio: [1, 2, 3]}
budget: {params: 300k}
explore: {method: s4, iterations: 3, samples: 50, survey: 50}
train: {min_epochs: 5, min_steps: 300}
search: {generations: 5, population: 20}
retrain: {min_epochs: 12}
