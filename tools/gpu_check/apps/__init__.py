"""The Serve app that the check runs, and its two kinds of model."""
