from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("tensors", "welcome", "offer", "compute", "make_key", "collect", "unlock", "done", "unknown", "unapproved", "refusal", "key", "values", "lock", "disclosure")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    MAKE_KEY_FIELD_NUMBER: _ClassVar[int]
    COLLECT_FIELD_NUMBER: _ClassVar[int]
    UNLOCK_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    UNAPPROVED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    LOCK_FIELD_NUMBER: _ClassVar[int]
    DISCLOSURE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    welcome: Empty
    offer: str
    compute: Compute
    make_key: Empty
    collect: Collect
    unlock: Empty
    done: Empty
    unknown: Empty
    unapproved: Empty
    refusal: Refusal
    key: SignedKey
    values: Empty
    lock: bytes
    disclosure: Disclosure
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., welcome: _Optional[_Union[Empty, _Mapping]] = ..., offer: _Optional[str] = ..., compute: _Optional[_Union[Compute, _Mapping]] = ..., make_key: _Optional[_Union[Empty, _Mapping]] = ..., collect: _Optional[_Union[Collect, _Mapping]] = ..., unlock: _Optional[_Union[Empty, _Mapping]] = ..., done: _Optional[_Union[Empty, _Mapping]] = ..., unknown: _Optional[_Union[Empty, _Mapping]] = ..., unapproved: _Optional[_Union[Empty, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., key: _Optional[_Union[SignedKey, _Mapping]] = ..., values: _Optional[_Union[Empty, _Mapping]] = ..., lock: _Optional[bytes] = ..., disclosure: _Optional[_Union[Disclosure, _Mapping]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("masked", "keeps", "outline", "sources", "inputs")
    MASKED_FIELD_NUMBER: _ClassVar[int]
    KEEPS_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    masked: bool
    keeps: bool
    outline: str
    sources: _containers.RepeatedScalarFieldContainer[str]
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    def __init__(self, masked: bool = ..., keeps: bool = ..., outline: _Optional[str] = ..., sources: _Optional[_Iterable[str]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("variable", "source", "column")
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    variable: int
    source: int
    column: int
    def __init__(self, variable: _Optional[int] = ..., source: _Optional[int] = ..., column: _Optional[int] = ...) -> None: ...

class Compute(_message.Message):
    __slots__ = ("digest", "step", "values", "details", "run", "memory", "next_memory")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    NEXT_MEMORY_FIELD_NUMBER: _ClassVar[int]
    digest: str
    step: int
    values: _containers.RepeatedCompositeFieldContainer[Value]
    details: _containers.RepeatedScalarFieldContainer[str]
    run: str
    memory: int
    next_memory: int
    def __init__(self, digest: _Optional[str] = ..., step: _Optional[int] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., details: _Optional[_Iterable[str]] = ..., run: _Optional[str] = ..., memory: _Optional[int] = ..., next_memory: _Optional[int] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("variable", "tensors", "held")
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    variable: int
    tensors: int
    held: str
    def __init__(self, variable: _Optional[int] = ..., tensors: _Optional[int] = ..., held: _Optional[str] = ...) -> None: ...

class Collect(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[SignedKey]
    def __init__(self, keys: _Optional[_Iterable[_Union[SignedKey, _Mapping]]] = ...) -> None: ...

class SignedKey(_message.Message):
    __slots__ = ("certificate", "key", "signature")
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    certificate: bytes
    key: bytes
    signature: bytes
    def __init__(self, certificate: _Optional[bytes] = ..., key: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "detail")
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    reason: str
    detail: str
    def __init__(self, reason: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class Disclosure(_message.Message):
    __slots__ = ("inputs", "steps", "kept")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    kept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, inputs: _Optional[_Iterable[str]] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., kept: _Optional[_Iterable[str]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("name", "way")
    class Way(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PLAIN: _ClassVar[Item.Way]
        PLAIN_SUM: _ClassVar[Item.Way]
        MASKED_SUM: _ClassVar[Item.Way]
        MASKED_RESIDUES: _ClassVar[Item.Way]
        ROWS: _ClassVar[Item.Way]
    PLAIN: Item.Way
    PLAIN_SUM: Item.Way
    MASKED_SUM: Item.Way
    MASKED_RESIDUES: Item.Way
    ROWS: Item.Way
    NAME_FIELD_NUMBER: _ClassVar[int]
    WAY_FIELD_NUMBER: _ClassVar[int]
    name: str
    way: Item.Way
    def __init__(self, name: _Optional[str] = ..., way: _Optional[_Union[Item.Way, str]] = ...) -> None: ...
