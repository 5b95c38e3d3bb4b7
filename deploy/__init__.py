"""The command line, and the planning and supervision of processes."""
