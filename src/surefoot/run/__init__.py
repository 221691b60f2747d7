"""Commit, resume, retention, and finding what is in a folder."""
