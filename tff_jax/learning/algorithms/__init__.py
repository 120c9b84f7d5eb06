"""The parts of an algorithm, the round that joins them, and the named algorithms."""
