"""Training from a YAML config file. Only this package imports Hydra, OmegaConf and PyYAML for it."""
