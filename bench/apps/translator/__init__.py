"""t5-small, as a Hugging Face endpoint."""
