# A small Shunted search, for two cores.
data: builtin:demo
family: {name: shunted, image_size: 32}
space: {embed_dim: [8, 12, 16], depth: [1, 2], mlp_ratio: [1, 2, 3]}
budget: {params: 360k}
explore: {method: s4, iterations: 2, samples: 50, survey: 50}
train: {min_epochs: 2, min_steps: 120}
search: {generations: 5, population: 20}
retrain: {min_epochs: 4, min_steps: 240}
