"""Data-parallel training: every process holds all the state, and steps on a share of the batch."""
