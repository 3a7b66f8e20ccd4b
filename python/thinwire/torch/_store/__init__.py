"""Training through a parameter store."""
