# A small search for a decoder on DINOv2, for two cores.
# With no augmentation, the backbone runs once for each image.
data: builtin:demo
family: {name: ladder, backbone: facebook/dinov2-small, image_size: 56, head_dim: 16}
space: {embed_dim: [48, 64, 80], depth: [2, 3, 4], mlp_ratio: [2, 3, 4]}
budget: {params: 280k}
explore: {method: s4, iterations: 2, samples: 50, survey: 50}
train: {min_epochs: 3, min_steps: 180}
search: {generations: 5, population: 20}
retrain: {min_epochs: 6, min_steps: 360}
