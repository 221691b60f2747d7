"""`Run`, and the public ways to read what it saved."""
