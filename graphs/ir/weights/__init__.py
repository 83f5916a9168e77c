"""The evidence on which `parameters` tells a trained weight from a constant."""
