"""Batch norm in training: its modes, its running statistics, and putting a folded one back."""
