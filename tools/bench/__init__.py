"""`ortgrad bench`: checks a result, then times it beside PyTorch and stock ORT."""
