"""The part of XLA's foreign function interface that the bridge uses.

The structs are those of ``xla/ffi/api/c_api.h``, which ships with jaxlib. Each constant is the
position of a field, in 8-byte words. To support a new version, compare its header with these.
"""

import re
from pathlib import Path

import jax

# The versions whose structs have this layout, from JAX 0.10.2 to 0.12.2.
KNOWN_VERSIONS = [(0, 3), (0, 4), (0, 5), (0, 6)]

# XLA_FFI_CallFrame
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_OPERANDS, FRAME_RESULT_COUNT, FRAME_RESULTS = 9, 12, 14
# XLA_FFI_Buffer
BUFFER_DATA = 3
# XLA_FFI_Api
API_DESTROY_ERROR, API_SCHEDULE, API_THREAD_COUNT = 8, 17, 18
# XLA_FFI_Metadata_Extension, and the XLA_FFI_Metadata that it points to
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION, METADATA_TRAITS = 1, 3, 3, 4
METADATA_EXTENSION_TYPE = 1


def installed_version() -> tuple[int, ...]:
    """The major and minor version of the interface in this jaxlib."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
