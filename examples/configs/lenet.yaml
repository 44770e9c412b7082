# LeNet on scikit-learn's digits.
#
#   powertrain run examples/configs/lenet.yaml
#   powertrain run examples/configs/lenet.yaml lr=1e-3 batch_size=128 --engine=ddp --logdir=logs/other

lr: 5e-3
batch_size: 64  # the global batch size

num_epochs: 5
logdir: logs/lenet
valid_metric: accuracy01

runner:
  _target_: powertrain.SupervisedRunner

loaders:
  train:
    _target_: torch.utils.data.DataLoader
    dataset: {_target_: digits.dataset, train: true}  # digits.py is in this folder
    batch_size: ${batch_size}
    shuffle: true
  valid:
    _target_: torch.utils.data.DataLoader
    dataset: {_target_: digits.dataset, train: false}
    batch_size: ${batch_size}

model:
  _target_: digits.LeNet
  num_classes: 10

criterion:
  _target_: torch.nn.CrossEntropyLoss

optimizer:
  _target_: torch.optim.AdamW
  lr: ${lr}
  weight_decay: 1e-2

scheduler:
  _target_: torch.optim.lr_scheduler.OneCycleLR
  max_lr: ${lr}
  total_steps: ${total_steps}

callbacks:
  accuracy: {_target_: powertrain.AccuracyCallback, topk: [1, 3]}
  scheduler: {_target_: powertrain.SchedulerCallback, mode: batch}

loggers:
  csv: {_target_: powertrain.CSVLogger}
