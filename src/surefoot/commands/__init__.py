"""Looking after what is on disk: the work behind the commands, which only parse and print."""
