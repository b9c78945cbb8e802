"""The node's GPUs, before any *_VISIBLE_DEVICES is applied."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

from rankrun.wire.facts import Gpu
from rankrun.wire.messages import Program


def probe(program: Program) -> list[Gpu]:
    return _nvidia()


def _nvidia() -> list[Gpu]:
    try:  # pynvml takes longer to import than the rest of the agent
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError_DriverNotLoaded:
        return []
    found = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError_NoPermission:  # outside this job's device cgroup, so CUDA will not count it
            continue
        pci = ""
        with suppress(nvml.NVMLError):
            pci = nvml.nvmlDeviceGetPciInfo(handle).busId[-12:].lower()
        name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
        found.append(Gpu("nvidia", name, uuid, pci, _mig_instances(nvml, handle)))
    return found


def _mig_instances(nvml: Any, handle: Any) -> list[str]:
    found = []
    with suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(handle)[0]:
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError):
                    found.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)))
    return found
