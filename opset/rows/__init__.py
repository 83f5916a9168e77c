"""Layer norm, softmax and batched products: what a transformer has besides its linear layers."""
