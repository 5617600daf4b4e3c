"""Ways to damage a file: byte by byte, or field by field, which gets past the parser."""

import json

from google.protobuf.descriptor import FieldDescriptor

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 64, 2**15, 2**24, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e30, 1e-40, float("inf"), float("nan")]


def damaged_bytes(draw, data, places=None):
    """`places` are the offsets that are worth damaging."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 1, 2, 8])):
        at, count = draw.choice(places or range(len(data) + 1)), draw.choice([1, 1, 4, 50])
        match draw.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + count]
            case 2:
                data[at:at] = draw.randbytes(count)
            case 3:
                data[at : at + count] = draw.choice([b"\0", b"\x7f", b"\xff"]) * count
            case _:
                data[at : at + 1] = bytes(x ^ 1 << draw.randrange(8) for x in data[at : at + 1])
    return bytes(data)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _other_value(draw, field, old, fields):
    if field.enum_type:
        return draw.choice(field.enum_type.values).number
    if field.type == FieldDescriptor.TYPE_BYTES and old and not len(old) % 4:
        width = draw.choice([4, 8] if len(old) % 8 == 0 else [4])
        at, number = draw.randrange(0, len(old), width), draw.choice(INTEGERS)
        return old[:at] + (number % 256**width).to_bytes(width, "little") + old[at + width :]
    if isinstance(old, str | bytes):
        message = draw.choice([message for message, other in fields if other == field])
        found = getattr(message, field.name)
        return draw.choice([*found, old[:0]] if field.is_repeated else [found] * 4 + [old[:0]])
    if isinstance(old, bool):
        return not old
    if isinstance(old, float):
        return draw.choice(FLOATS)
    number = draw.choice([*INTEGERS, *[draw.randrange(24), old // 2 + 1] * 4])
    if field.cpp_type in (FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_UINT32):
        number = max(min(number, 2**31 - 1), -(2**31))
    signed = field.cpp_type in (FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_INT64)
    return number if signed else abs(number)


def damaged_message(draw, kind, data):
    """Numbers matter most, and are the rarest fields, so a kind of field is drawn first."""
    root = kind.FromString(data)
    for _ in range(draw.choice([1, 1, 2])):
        fields = list(_fields(root))
        if not fields:
            break
        field = draw.choice(sorted({x for _, x in fields}, key=lambda x: x.full_name))
        message = draw.choice([message for message, other in fields if other == field])
        value, action = getattr(message, field.name), draw.randrange(6)
        if not field.is_repeated:
            if field.message_type or action == 0:
                message.ClearField(field.name)
            else:
                setattr(message, field.name, _other_value(draw, field, value, fields))
            continue
        at = draw.randrange(len(value))
        if action == 0 or (field.message_type and action % 2):
            del value[at]
        elif action == 1 or field.message_type:
            value.append(value[at])
        else:
            value[at] = _other_value(draw, field, value[at], fields)
    return root.SerializeToString()


def damaged_record(draw, data):
    record = json.loads(data)
    others = [None, True, [], {}, "", "x\0", {"a": None}, *INTEGERS, *FLOATS, *record.values()]
    name = draw.choice(list(record))
    record[name] = draw.choice(others)
    if name == "choice":
        record[name] = draw.choice(["vectors=99", "*/ abort(); /*", record[name]])
    return json.dumps(record).encode()
