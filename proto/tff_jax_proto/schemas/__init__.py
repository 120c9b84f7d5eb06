"""Protobuf schemas. `make schemas` regenerates the `_pb2` modules."""
