"""Sets up a private run, and keeps the account of its epsilon."""
