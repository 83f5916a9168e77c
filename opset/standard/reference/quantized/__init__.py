"""References of the quantised operators. A code q with zero point z stands for (q - z) · scale."""
