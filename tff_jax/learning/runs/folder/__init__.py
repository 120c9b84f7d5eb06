"""The files in the folder of a run. docs/format.md specifies them."""
