"""Only says what to use for Catalyst's ``contrib``."""

raise ImportError(
    "powertrain has no contrib. Take data sets from torchvision or datasets, layers and schedulers from torch, and "
    "losses and samplers from a library of their field, such as segmentation-models-pytorch or pytorch-metric-learning."
)
