"""The train-step gate: `python -m crossdock.train_step`, under torchrun. Its modules are not a public API."""
