"""Batches concurrent calls: for the frameworks' decorators, and for `--auto-batch`."""
