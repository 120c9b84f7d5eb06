from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StableHloPayload(_message.Message):
    __slots__ = ("version", "function", "vjp")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    VJP_FIELD_NUMBER: _ClassVar[int]
    version: int
    function: StableHloModule
    vjp: StableHloModule
    def __init__(self, version: _Optional[int] = ..., function: _Optional[_Union[StableHloModule, _Mapping]] = ..., vjp: _Optional[_Union[StableHloModule, _Mapping]] = ...) -> None: ...

class StableHloModule(_message.Message):
    __slots__ = ("artifact", "platforms", "argument_shapes", "result_shapes")
    ARTIFACT_FIELD_NUMBER: _ClassVar[int]
    PLATFORMS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    RESULT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    artifact: bytes
    platforms: _containers.RepeatedScalarFieldContainer[str]
    argument_shapes: _containers.RepeatedCompositeFieldContainer[SymbolicShape]
    result_shapes: _containers.RepeatedCompositeFieldContainer[SymbolicShape]
    def __init__(self, artifact: _Optional[bytes] = ..., platforms: _Optional[_Iterable[str]] = ..., argument_shapes: _Optional[_Iterable[_Union[SymbolicShape, _Mapping]]] = ..., result_shapes: _Optional[_Iterable[_Union[SymbolicShape, _Mapping]]] = ...) -> None: ...

class SymbolicShape(_message.Message):
    __slots__ = ("dimensions",)
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, dimensions: _Optional[_Iterable[str]] = ...) -> None: ...
