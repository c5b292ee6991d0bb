"""The APIs that Ray has removed: those of 1.x, call graphs, and handles before 2.10."""
