"""Operators that read a picture at computed places, and the parts that their gradients share."""
