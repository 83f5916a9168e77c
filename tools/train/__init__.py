"""What `ortgrad train` does: reads the data, fits the model to it, and runs the epochs."""
