# Fashion-MNIST in a few minutes on two cores.
# The start space is close to the budget, so it can grow along one dimension only by giving up another.
data: builtin:demo
device: cpu
family: {name: vit, image_size: 28, patch_size: 7, head_dim: 16}
space: {embed_dim: [16, 32, 48], depth: [3, 4, 5], num_heads: [1, 2, 3], mlp_ratio: [2, 3, 4]}
budget: {params: 50k}
explore: {method: s4, iterations: 3, samples: 100}
train: {min_epochs: 5, min_steps: 300}
search: {generations: 10, population: 30}
retrain: {min_epochs: 15}
