"""The parts of TensorFlow's protocol buffers that a model needs.

They are declared in a pool of their own, so they need no TensorFlow and cannot clash with it. A map
is declared as what it is in both encodings: a list of entries.
"""

from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped, unused-ignore]

# The classes are made at run time, so their fields have no static types.
Message: TypeAlias = Any

# In the order of their codes.
_TYPES = """
    invalid float double int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32
    bfloat16 qint16 quint16 uint16 complex128 half resource variant uint32 uint64 float8_e5m2
    float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2
    float4_e2m1fn
"""
TYPE_NAMES = tuple(_TYPES.split())
# Added to a type's code for a reference to a 1.x variable of that type.
REFERENCE = 100

# Each field is "number name type". A star marks a list.
_MESSAGES = {
    "Dim": "1 size int64",
    "Shape": "2 dim *Dim, 3 unknown_rank bool",
    "Tensor": "1 dtype DataType, 2 tensor_shape Shape, 4 tensor_content bytes, 5 float_val *float,"
    "6 double_val *double, 7 int_val *int32, 8 string_val *bytes, 9 scomplex_val *float,"
    "10 int64_val *int64, 11 bool_val *bool, 12 dcomplex_val *double, 13 half_val *int32,"
    "16 uint32_val *uint32, 17 uint64_val *uint64",
    "FunctionName": "1 name string",
    "List": "2 s *bytes, 3 i *int64, 4 f *float, 5 b *bool, 6 type *DataType, 7 shape *Shape,"
    "8 tensor *Tensor, 9 func *FunctionName",
    "Attribute": "1 list List, 2 s bytes, 3 i int64, 4 f float, 5 b bool, 6 type DataType,"
    "7 shape Shape, 8 tensor Tensor, 10 func FunctionName",
    "AttributeEntry": "1 key string, 2 value Attribute",
    "Node": "1 name string, 2 op string, 3 input *string, 5 attr *AttributeEntry",
    "Argument": "1 name string",
    "Header": "1 name string, 2 input_arg *Argument, 3 output_arg *Argument",
    "TextEntry": "1 key string, 2 value string",
    "Function": "1 signature Header, 3 node_def *Node, 4 ret *TextEntry, 6 control_ret *TextEntry",
    "Library": "1 function *Function",
    "Versions": "1 producer int32",
    "Graph": "1 node *Node, 2 library Library, 4 versions Versions",
    "TensorInfo": "1 name string, 2 dtype DataType, 3 tensor_shape Shape",
    "TensorInfoEntry": "1 key string, 2 value TensorInfo",
    "Signature": "1 inputs *TensorInfoEntry, 2 outputs *TensorInfoEntry",
    "SignatureEntry": "1 key string, 2 value Signature",
    "MetaInfo": "4 tags *string, 5 tensorflow_version string",
    "Saver": "3 restore_op_name string",
    "MetaGraph": "1 meta_info_def MetaInfo, 2 graph_def Graph, 3 saver_def Saver,"
    "5 signature_def *SignatureEntry",
    "SavedModel": "2 meta_graphs *MetaGraph",
    "BundleHeader": "1 num_shards int32, 2 endianness int32",
    "BundleEntry": "1 dtype DataType, 2 shape Shape, 3 shard_id int32, 4 offset int64,"
    "5 size int64, 6 crc32c fixed32, 7 slices *bytes",
}


def _declare() -> dict[str, Any]:
    # Unlike proto2, this refuses a name that is not UTF-8. Unlike proto3, it keeps a field of 0.
    file = descriptor_pb2.FileDescriptorProto(
        name="tensorflow.proto", syntax="editions", edition=descriptor_pb2.EDITION_2023
    )
    file.options.features.enum_type = descriptor_pb2.FeatureSet.CLOSED
    types = file.enum_type.add(name="DataType")
    for code, name in enumerate(TYPE_NAMES):
        types.value.add(name=f"DT_{name.upper()}", number=code)
        types.value.add(name=f"DT_{name.upper()}_REF", number=code + REFERENCE)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.removeprefix("*")
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_MESSAGE if kind in _MESSAGES else field.TYPE_ENUM
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {x: message_factory.GetMessageClass(pool.FindMessageTypeByName(x)) for x in _MESSAGES}


CLASSES = _declare()


def entries(field: Message) -> dict[str, Any]:
    return {entry.key: entry.value for entry in field}
