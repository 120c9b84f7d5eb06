"""Checks of users' settings, and arithmetic on pytrees."""
