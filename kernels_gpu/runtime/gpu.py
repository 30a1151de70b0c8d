"""Which GPU a program is being lowered for."""

import re
from typing import NamedTuple

import jax

# Triton compiles for Ampere and later.
LEAST_CAPABILITY = 80

# The compute capability of a GPU that is named but is not in this machine. The first match counts.
_CAPABILITIES = {
    r"\b(K\d0|M\d0|P4|P40|P100|GTX|TITAN)": 60,
    r"V100": 70,
    r"\bT4G?\b|RTX 20\d0\b(?! Ada)|Quadro": 75,
    r"\bL40?S?\b|Ada|RTX 40\d0": 89,
    r"H[128]00|H20\b": 90,
    r"B[12]00": 100,
    r"B300": 103,
    r"Blackwell|RTX 50\d0": 120,
}


class Gpu(NamedTuple):
    """A model of GPU.

    Attributes:
        name: What JAX calls its ``device_kind``.
        capability: Its compute capability, such as 90 for sm_90.
        device: One that this process can compile for, or None if the machine has none.
    """

    name: str
    capability: int
    device: jax.Device | None  # type: ignore[valid-type, unused-ignore]

    @property
    def has_triton(self) -> bool:
        return self.capability >= LEAST_CAPABILITY


def candidates(name: str | None) -> list[Gpu]:
    """The GPUs that a program may run on, the oldest first. There is at least one.

    Args:
        name: The model that the program is for, if JAX says. If it does not, it may reuse the
            lowered program on any GPU of the machine, whichever is the default device.
    """
    present = [
        Gpu(device.device_kind, int(device.compute_capability.replace(".", "")), device)
        for device in _local_gpus()
        if name in (None, device.device_kind)
    ]
    if present:
        # Running on a card makes JAX reserve its memory, so the one in use leads its equals.
        in_use = jax.default_device.value
        return sorted(present, key=lambda gpu: (gpu.capability, gpu.device != in_use))
    name = name or "unknown GPU"
    known = (number for pattern, number in _CAPABILITIES.items() if re.search(pattern, name))
    return [Gpu(name, next(known, LEAST_CAPABILITY), None)]


def _local_gpus() -> list[jax.Device]:  # type: ignore[valid-type, unused-ignore]
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # JAX has no CUDA backend here.
        return []
