"""Saving and resuming from several workers together. docs/workers.md has the protocol."""
