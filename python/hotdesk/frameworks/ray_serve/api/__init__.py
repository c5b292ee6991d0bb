"""What users' code builds and calls: deployments, handles and decorators."""
