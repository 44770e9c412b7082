# A Vision Transformer on scikit-learn's digits, with each layer sharded over two ranks.
#
#   powertrain run examples/configs/vit.yaml
#   powertrain run examples/configs/vit.yaml engine.nproc=4 width=128   # two replicas, each on two ranks

width: 64
image_size: 16
batch_size: 64  # the global batch size

engine:
  name: tp
  nproc: 2
  tp: 2

num_epochs: 10
grad_clip_norm: 1.0
logdir: logs/vit
valid_metric: accuracy01

loaders:
  train:
    _target_: torch.utils.data.DataLoader
    dataset:
      _target_: digits.dataset  # digits.py is in this folder
      train: true
      size: ${image_size}
    batch_size: ${batch_size}
    shuffle: true
  valid:
    _target_: torch.utils.data.DataLoader
    dataset:
      _target_: digits.dataset
      train: false
      size: ${image_size}
    batch_size: ${batch_size}

model:
  _target_: transformers.ViTForImageClassification
  config:
    _target_: transformers.ViTConfig
    image_size: ${image_size}
    patch_size: 8
    num_channels: 1
    hidden_size: ${width}
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_labels: 10

criterion:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.1

optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-3
  weight_decay: 0.05

scheduler:
  _target_: transformers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10
  num_training_steps: ${total_steps}

callbacks:
  accuracy: {_target_: powertrain.AccuracyCallback}
  scheduler: {_target_: powertrain.SchedulerCallback, mode: batch}
