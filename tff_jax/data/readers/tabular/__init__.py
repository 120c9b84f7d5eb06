"""Readers of tables, and what they share: finding the header and understanding the cells."""
