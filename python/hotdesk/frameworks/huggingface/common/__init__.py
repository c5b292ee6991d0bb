"""Code shared by models with a `handler.py` and models served by a default pipeline."""
