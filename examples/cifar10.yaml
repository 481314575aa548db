# s4ext run examples/cifar10.yaml --data FOLDER
# FOLDER holds CIFAR-10 as Hugging Face Parquet files. Classes and channels come from the data.
family: {name: vit, image_size: 32, patch_size: 8, head_dim: 16, stem_channels: [24, 48, 48, 48]}
space: {embed_dim: [48, 64, 80], depth: [1, 2, 3], num_heads: [2, 3, 4], mlp_ratio: [1, 2, 3]}
budget: {params: 150k}
explore: {method: s4, iterations: 3, samples: 100}
train: {min_epochs: 4, weight_decay: 0.2, flip: true, shift: 0.0625}
search: {generations: 20, population: 50}
retrain: {min_epochs: 12, weight_decay: 0.2, flip: true, shift: 0.0625}
