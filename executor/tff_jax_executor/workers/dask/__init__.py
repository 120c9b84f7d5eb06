"""Runs shards on a Dask cluster. Importing these modules needs `distributed`.

`driver.py` turns a stage into tasks, and `tasks.py` has what the workers run. `wire.py` packs the
values that travel, `residents.py` keeps large ones on the workers, and `connection.py` does all
the talking to the scheduler.
"""
