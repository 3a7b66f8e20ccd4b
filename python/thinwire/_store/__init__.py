"""The parameter store's Python frontend."""
