# The paper's ViT search (AutoFormer's variant), 30M.
# The paper gives the family and the budget. The start space, its steps and the schedule are ours.
# The centre is ViT-S with two more blocks, below the paper's hand-designed model of 28.7M.
family: {name: vit, image_size: 224, patch_size: 16, relative_position: true, pool: mean}
space:
  embed_dim: [320, 384, 448]
  depth: [13, 14, 15]
  num_heads: [5, 6, 7]
  mlp_ratio: [3.5, 4, 4.5]
budget: {params: 30M}
explore: {method: s4, iterations: 3, samples: 100, warm_start: false}
train: {recipe: deit, batch_size: 256, epochs: 100}
retrain: {recipe: deit, batch_size: 256, epochs: 300, finetune: false}
