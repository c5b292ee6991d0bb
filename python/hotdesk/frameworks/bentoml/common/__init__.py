"""What the class API and the legacy runners API share."""
