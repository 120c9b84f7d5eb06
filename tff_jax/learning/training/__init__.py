"""Many rounds: the schedule, the loop and evaluation. Nothing here writes a file."""
