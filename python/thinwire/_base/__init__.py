"""Argument conversion, state dict layout and units, which every other package uses."""
