"""The runners API, from BentoML before 1.2."""
