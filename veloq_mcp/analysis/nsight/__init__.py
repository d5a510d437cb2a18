"""Verbs on what Nsight Systems samples beside the timeline."""
