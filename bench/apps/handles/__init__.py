"""A deployment that times its own calls to another."""
