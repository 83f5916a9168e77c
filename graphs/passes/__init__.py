"""The graph passes, which rewrite a model for speed. `pipeline.py` lists them in order."""
