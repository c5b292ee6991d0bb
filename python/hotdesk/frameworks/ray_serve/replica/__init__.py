"""Runs a deployment in a replica."""
