"""Single instances of our operators, and the problem strings that name them."""
