"""Runs shares on a Dask cluster. Importing its modules needs `distributed`."""
