"""Turns a quantised model into a float one that rounds as it does, and writes trained weights back.

docs/quantization.md describes the method.
"""
