"""A folder of checkpoints: what is in it, how one gets there, and what may be deleted."""
