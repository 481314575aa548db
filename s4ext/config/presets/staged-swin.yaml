# A Swin search over each stage's depth, heads, MLP ratio and window, 30M.
# The centre is Swin-T, and the space holds S3-T. Its choices and the schedule are ours.
family: {name: swin, image_size: 224, by_stage: true}
space:
  embed_dim: [80, 96, 112]
  depth: [[1, 2, 3], [1, 2, 3], [4, 6, 8], [1, 2, 3]]
  num_heads: [[2, 3, 4], [5, 6, 7], [10, 12, 14], [20, 24, 28]]
  mlp_ratio: [[3.5, 4, 4.5], [3.5, 4, 4.5], [3.5, 4, 4.5], [3.5, 4, 4.5]]
  window_size: [[7, 14], [7, 14], [7, 14], [7]]
budget: {params: 30M}
explore: {method: s4, iterations: 3, samples: 100}
train: {recipe: deit, batch_size: 256, epochs: 100}
retrain: {recipe: deit, batch_size: 256, epochs: 300}
