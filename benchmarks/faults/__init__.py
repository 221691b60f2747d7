"""The fault campaign. docs/faults.md has the commands and the figures."""
