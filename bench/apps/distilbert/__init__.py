"""A real model on the CPU. Its settings come from the environment."""
