# The paper's Swin search, 30M.
# The paper gives the family and the budget. The start space, its steps and the schedule are ours.
# The centre is the paper's hand-designed model: Swin-T with 12 heads in its last stage.
family: {name: swin, image_size: 224}
space: {embed_dim: [84, 96, 108], depth: [4, 6, 8], mlp_ratio: [3.5, 4, 4.5]}
budget: {params: 30M}
explore: {method: s4, iterations: 3, samples: 100, warm_start: false}
train: {recipe: deit, batch_size: 256, epochs: 100}
retrain: {recipe: deit, batch_size: 256, epochs: 300, finetune: false}
