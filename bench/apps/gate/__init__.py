"""An echo that a request can block, so that all the others wait."""
