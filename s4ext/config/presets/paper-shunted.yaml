# The paper's Shunted search, 22M.
# The paper gives the family and the budget. The start space, its steps and the schedule are ours.
# The centre is Shunted-S with a ratio of 3.5: at its own 4, SUN397's head takes it past 22M.
family: {name: shunted, image_size: 224}
space: {embed_dim: [56, 64, 72], depth: [3, 4, 5], mlp_ratio: [3, 3.5, 4]}
budget: {params: 22M}
explore: {method: s4, iterations: 3, samples: 100, warm_start: false}
train: {recipe: deit, batch_size: 256, epochs: 100}
retrain: {recipe: deit, batch_size: 256, epochs: 300, finetune: false}
