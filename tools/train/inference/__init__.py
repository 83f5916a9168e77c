"""Uses a trained model: `ortgrad predict` and `ortgrad evaluate`."""
