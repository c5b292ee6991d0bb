"""The work of `uneven`, behind BentoML's runners API."""
