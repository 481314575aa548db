format: 1
data: data.npz
seed: 0
device: cpu
budget:
  params: 1500
  macs: null
  min_params: null
  rule: center
train:
  epochs: 3
  min_epochs: null
  min_steps: null
  batch_size: 16
  lr: 0.03
  weight_decay: 0.05
  warmup: 0.1
  clip_grad: 1.0
  label_smoothing: 0.1
  drop_path: 0.0
  sampling: single
  precision: auto
  flip: false
  shift: 0.0
  min_crop_area: 1.0
  rand_augment: 0
  mixup: 0.0
  cutmix: 0.0
  erasing: 0.0
retrain:
  epochs: 3
  min_epochs: null
  min_steps: null
  batch_size: 16
  lr: 0.01
  weight_decay: 0.05
  warmup: 0.1
  clip_grad: 1.0
  label_smoothing: 0.1
  drop_path: 0.0
  precision: auto
  flip: false
  shift: 0.0
  min_crop_area: 1.0
  rand_augment: 0
  mixup: 0.0
  cutmix: 0.0
  erasing: 0.0
  finetune: true
search:
  metric: accuracy
  method: evolution
  generations: 1
  population: 3
  parents: 10
  racing: true
evaluate:
  backend: null
  dtype: fp32
pretrained: null
family:
  name: vit
  image_size: 4
  patch_size: 2
  num_classes: 3
  in_chans: 3
  head_dim: 4
  relative_position: false
  pool: cls
  norm_eps: null
  moving_qkv_bias: false
space:
  embed_dim: [4, 8]
  depth: [1]
  num_heads: [1]
  mlp_ratio: [1]
  steps:
    embed_dim: 4
    depth: 0
    num_heads: 0
    mlp_ratio: 0
  per_block: true
explore:
  method: s4
  iterations: 1
  samples: 4
  estimator: default
  move: cosine
  survey: 3
  threshold: 0.0005
  warm_start: true
  warm_epochs: 2
