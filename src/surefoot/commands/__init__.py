"""What the commands do, a module each: paths in, a report out."""
