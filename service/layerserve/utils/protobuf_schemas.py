"""Protobuf message classes from short schemas, in a private descriptor pool that cannot conflict with TensorFlow's."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(parent: Any, name: str, number: int, type_name: str, enum_names: Collection[str]) -> None:
    label = _Field.LABEL_REPEATED if type_name.endswith(("[]", "{}")) else _Field.LABEL_OPTIONAL
    field = parent.field.add(name=name, number=number, label=label)
    if type_name.endswith("{}"):
        entry = parent.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, "string", enum_names)
        _add_field(entry, "value", 2, type_name.removesuffix("{}"), enum_names)
        type_name = entry.name
    type_name = type_name.removesuffix("[]")
    if type_name.islower():
        field.type = getattr(_Field, f"TYPE_{type_name.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if type_name in enum_names else _Field.TYPE_MESSAGE
        field.type_name = type_name


def build_message_classes(
    messages: Mapping[str, str], oneof_messages: Collection[str], enums: Mapping[str, Mapping[str, int]]
) -> dict[str, Any]:
    """Return a class for each of `messages`, whose fields are "name number type", separated by commas.

    The type "T[]" is a repeated field, and "T{}" a map with string keys. All fields of each of `oneof_messages` form
    one oneof, named "value".
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", package="schema", syntax="proto3")
    for enum_name, numbers in enums.items():
        file.enum_type.add(name=enum_name, value=[{"name": name, "number": number} for name, number in numbers.items()])
    for message_name, fields in messages.items():
        descriptor = file.message_type.add(name=message_name)
        for name, number_text, type_name in map(str.split, fields.split(",")):
            _add_field(descriptor, name, int(number_text), type_name, enums)
        if message_name in oneof_messages:
            descriptor.oneof_decl.add(name="value")
            for field in descriptor.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"schema.{name}")) for name in messages}
