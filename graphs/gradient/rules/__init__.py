"""The gradient rules, one module for each family."""
