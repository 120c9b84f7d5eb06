from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HloOutline(_message.Message):
    __slots__ = ("computations", "id", "stack_frame_index")
    class Instruction(_message.Message):
        __slots__ = ("opcode", "custom_call_target", "id", "operand_ids", "control_predecessor_ids", "metadata")
        OPCODE_FIELD_NUMBER: _ClassVar[int]
        CUSTOM_CALL_TARGET_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        OPERAND_IDS_FIELD_NUMBER: _ClassVar[int]
        CONTROL_PREDECESSOR_IDS_FIELD_NUMBER: _ClassVar[int]
        METADATA_FIELD_NUMBER: _ClassVar[int]
        opcode: str
        custom_call_target: str
        id: int
        operand_ids: _containers.RepeatedScalarFieldContainer[int]
        control_predecessor_ids: _containers.RepeatedScalarFieldContainer[int]
        metadata: bytes
        def __init__(self, opcode: _Optional[str] = ..., custom_call_target: _Optional[str] = ..., id: _Optional[int] = ..., operand_ids: _Optional[_Iterable[int]] = ..., control_predecessor_ids: _Optional[_Iterable[int]] = ..., metadata: _Optional[bytes] = ...) -> None: ...
    class Computation(_message.Message):
        __slots__ = ("instructions", "root_id")
        INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
        ROOT_ID_FIELD_NUMBER: _ClassVar[int]
        instructions: _containers.RepeatedCompositeFieldContainer[HloOutline.Instruction]
        root_id: int
        def __init__(self, instructions: _Optional[_Iterable[_Union[HloOutline.Instruction, _Mapping]]] = ..., root_id: _Optional[int] = ...) -> None: ...
    COMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STACK_FRAME_INDEX_FIELD_NUMBER: _ClassVar[int]
    computations: _containers.RepeatedCompositeFieldContainer[HloOutline.Computation]
    id: int
    stack_frame_index: bytes
    def __init__(self, computations: _Optional[_Iterable[_Union[HloOutline.Computation, _Mapping]]] = ..., id: _Optional[int] = ..., stack_frame_index: _Optional[bytes] = ...) -> None: ...
