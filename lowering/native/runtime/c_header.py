"""Reading from a C header where the fields of its structs are, on a 64-bit machine."""

import re
from typing import NamedTuple


class Field(NamedTuple):
    """In bytes."""

    offset: int
    size: int


class Layout(NamedTuple):
    """Of a type.

    Attributes:
        fields: Those up to the first that could not be read. A nested one is ``"outer.inner"``.
        size: Its bytes, or None if it could not be read to its end.
        alignment: What its address is a multiple of.
    """

    fields: dict[str, Field]
    size: int | None
    alignment: int = 1


_SIZES = {"bool": 1, "char": 1, "int": 4, "size_t": 8} | {
    f"{sign}int{8 * size}_t": size for sign in ("", "u") for size in (1, 2, 4, 8)
}
_DECLARATION = re.compile(r"\s*(?:const\s+)?(?:struct\s+)?(\w+)([\s*]+)(\w+)\s*")


class Header:
    """The plain structs and enums of a header. Nothing is guessed about anything else.

    Attributes:
        constants: The members of enums that are given a decimal number.
    """

    def __init__(self, text: str) -> None:
        text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
        self.constants = {name: int(x) for name, x in re.findall(r"\b(\w+) = (\d+)\s*[,}]", text)}
        self._structs = dict(re.findall(r"\bstruct\s+(\w+)\s*\{([^}]*)\}", text))
        self._aliases = {new: old for old, new in re.findall(r"typedef\s+(\w+)\s+(\w+);", text)}
        enums = re.findall(r"typedef\s+enum\s*\w*\s*\{[^}]*\}\s*(\w+);", text)
        self._sizes = _SIZES | dict.fromkeys(enums, 4)

    def layout(self, kind: str) -> Layout:
        if size := self._sizes.get(kind):
            return Layout({}, size, size)
        if kind in self._structs:
            return self._struct_layout(self._structs[kind])
        return self.layout(self._aliases[kind]) if kind in self._aliases else Layout({}, None)

    def _struct_layout(self, body: str) -> Layout:
        fields, end, alignment = dict[str, Field](), 0, 1
        for declaration in body.split(";")[:-1]:
            if not (match := _DECLARATION.fullmatch(declaration)):
                return Layout(fields, None)
            kind, stars, name = match.groups()
            member = Layout({}, 8, 8) if "*" in stars else self.layout(kind)
            if member.size is None:
                return Layout(fields, None)
            offset = end + -end % member.alignment
            fields[name] = Field(offset, member.size)
            for inner, field in member.fields.items():
                fields[f"{name}.{inner}"] = Field(offset + field.offset, field.size)
            end, alignment = offset + member.size, max(alignment, member.alignment)
        return Layout(fields, end + -end % alignment, alignment)
