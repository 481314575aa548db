# The paper's search for a decoder on a frozen CLIP, 5M.
# The paper's supplement gives only the decoder's 4 blocks, which the centre has. The budget, the
# start space, its steps and the schedule are ours. The budget counts the decoder alone.
family: {name: ladder, backbone: vit_base_patch16_clip_quickgelu_224.openai}
space: {embed_dim: [192, 256, 320], depth: [3, 4, 5], mlp_ratio: [3, 4, 5]}
budget: {params: 5M}
explore: {method: s4, iterations: 3, samples: 100, warm_start: false}
train: {recipe: deit, batch_size: 256, epochs: 20}
retrain: {recipe: deit, batch_size: 256, epochs: 30, finetune: false}
