"""Renders the scores of a model and the course of its training, as text, JSON and a page."""
