"""Implements `ortgrad bench`, which checks a result and times it beside PyTorch and stock ORT."""
