"""References of attention, signal processing and their kin."""
