"""Three replicas that block for as long as they are told, as a model does."""
