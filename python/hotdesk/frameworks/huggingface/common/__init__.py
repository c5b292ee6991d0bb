"""What handlers and the default pipelines share."""
