"""The part of XLA's foreign function interface that the bridge uses.

The structs are those of ``xla/ffi/api/c_api.h``, which ships with jaxlib. Any version will do whose
header agrees with what is written here.
"""

import re
from pathlib import Path

import jax

from jaxops.lowering.native.runtime.c_header import Field, Header

# The positions of fields, in 8-byte words.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_OPERANDS, FRAME_RESULT_COUNT, FRAME_RESULTS = 9, 12, 14
BUFFER_DATA = 3
API_CREATE_ERROR, API_DESTROY_ERROR, API_SCHEDULE, API_THREAD_COUNT = 6, 8, 17, 18
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION, METADATA_TRAITS = 1, 3, 3, 4

METADATA_EXTENSION_TYPE, OUT_OF_RANGE = 1, 11


def _word(position: int) -> Field:
    return Field(8 * position, 8)


def _half(position: int, half: int = 0) -> Field:
    return Field(8 * position + 4 * half, 4)


def _arguments(*names: str) -> dict[str, Field]:
    return {name: _word(i) for i, name in enumerate(("struct_size", "extension_start", *names))}


_FIELDS = {
    "XLA_FFI_CallFrame": {
        "extension_start": _word(FRAME_EXTENSION),
        "api": _word(FRAME_API),
        "ctx": _word(FRAME_CONTEXT),
        "args.args": _word(FRAME_OPERANDS),
        "rets.size": _word(FRAME_RESULT_COUNT),
        "rets.rets": _word(FRAME_RESULTS),
    },
    "XLA_FFI_Buffer": {"data": _word(BUFFER_DATA)},
    "XLA_FFI_Api": {
        "XLA_FFI_Error_Create": _word(API_CREATE_ERROR),
        "XLA_FFI_Error_Destroy": _word(API_DESTROY_ERROR),
        "XLA_FFI_ThreadPool_Schedule": _word(API_SCHEDULE),
        "XLA_FFI_ThreadPool_NumThreads": _word(API_THREAD_COUNT),
    },
    "XLA_FFI_Metadata_Extension": {
        "extension_base.type": _half(EXTENSION_TYPE),
        "metadata": _word(EXTENSION_METADATA),
    },
    "XLA_FFI_Metadata": {
        "api_version.major_version": _half(METADATA_VERSION),
        "api_version.minor_version": _half(METADATA_VERSION, 1),
        "traits": _half(METADATA_TRAITS),
    },
    "XLA_FFI_Error_Create_Args": _arguments("message") | {"errc": _half(3)},
    "XLA_FFI_Error_Destroy_Args": _arguments("error"),
    "XLA_FFI_ThreadPool_Schedule_Args": _arguments("ctx", "task", "data"),
    "XLA_FFI_ThreadPool_NumThreads_Args": _arguments("ctx", "num_threads"),
}
_CONSTANTS = {
    "XLA_FFI_Extension_Metadata": METADATA_EXTENSION_TYPE,
    "XLA_FFI_Error_Code_OUT_OF_RANGE": OUT_OF_RANGE,
}


def installed_header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")


def version(text: str) -> tuple[int, int]:
    """The major and minor version of a header."""
    major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)
    return int(major), int(minor)


def disagreement(text: str) -> str | None:
    """The name of something that the bridge uses, and that a header lacks or has changed."""
    header = Header(re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text))
    for struct, fields in _FIELDS.items():
        found = header.layout(struct).fields
        for name, field in fields.items():
            if found.get(name) != field:
                return f"{struct}.{name}"
    return next((name for name, x in _CONSTANTS.items() if header.constants.get(name) != x), None)
