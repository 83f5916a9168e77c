"""The pass that chooses between channels-first and channels-last."""
