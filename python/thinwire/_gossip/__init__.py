"""Averaging with neighbours, and one-sided windows."""
