"""Turning an importer's events into stored tables, with the costly joins done once."""
