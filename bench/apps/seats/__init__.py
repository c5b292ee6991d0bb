"""Two apps that each want both halves of the one GPU, which is simulated."""

LOAD_S = 2
