"""The core of the graph layer: shape analysis, constant folding and editing."""
