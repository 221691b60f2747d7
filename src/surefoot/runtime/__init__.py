"""What every layer needs of the process: threads, signals, exit, memory, logging, the clock."""
