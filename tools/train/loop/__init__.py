"""Runs the steps of `ortgrad train`, and judges and writes what comes of them."""
