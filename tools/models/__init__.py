"""The models that ship with ortgrad, built in code with seeded weights."""
