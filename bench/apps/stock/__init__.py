"""A real model, batched by hand: for the peers, and for a loop with no server."""
