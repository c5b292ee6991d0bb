"""One replica that answers with what it was sent."""
