"""Compiles a stage into an XLA executable, and makes its arguments from columns.

A cohort is divided at three scales. A *shard* is the clients of one worker. A *chunk* is the part
of a shard that one call of the executable takes. A *group* is the clients of a chunk that are
vectorized together; on a CPU that is usually one client.
"""
