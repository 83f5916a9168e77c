"""The tools that people run: the command line, the validator, the trainer and the benchmark."""
