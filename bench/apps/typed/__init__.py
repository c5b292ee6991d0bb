"""A FastAPI app that validates what it is sent, and what it sends back."""
