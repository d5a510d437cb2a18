"""Verbs on Triton logs."""
