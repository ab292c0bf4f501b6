"""Measures how fast a disk and a GPU's bus can deliver, with no code of Lockstep's."""

import ctypes
import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COPY_BYTES = 1 << 30
READ_BYTES = 4 << 20


def disk_rate(file: Path, n_threads: int, seconds: float) -> float:
    """Bytes a second, in direct reads at random places."""
    fd, n_places, began = (
        os.open(file, os.O_RDONLY | os.O_DIRECT),
        file.stat().st_size // READ_BYTES,
        time.perf_counter(),
    )

    def read(_: int) -> int:
        buffer, total = mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE), 0
        buffer.madvise(mmap.MADV_HUGEPAGE)
        while time.perf_counter() < began + seconds:
            total += os.preadv(fd, [buffer], random.randrange(n_places) * READ_BYTES)
        return total

    try:
        with ThreadPoolExecutor(n_threads) as pool:
            return sum(pool.map(read, range(n_threads))) / (time.perf_counter() - began)
    finally:
        os.close(fd)


class Card:
    """An NVIDIA GPU, through its driver."""

    def __init__(self, index: int) -> None:
        self.driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), index)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size: int) -> ctypes.c_void_p:
        memory = ctypes.c_void_p()
        self.call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(size))
        return memory

    def bus_rate(self) -> float:
        """Bytes a second from pinned memory, in the best of five copies."""
        target, source, seconds = self.allocate(COPY_BYTES), ctypes.c_void_p(), []
        self.call("cuMemAllocHost_v2", ctypes.byref(source), ctypes.c_size_t(COPY_BYTES))
        for _ in range(5):
            began = time.perf_counter()
            self.call("cuMemcpyHtoD_v2", target, source, ctypes.c_size_t(COPY_BYTES))
            self.call("cuCtxSynchronize")
            seconds.append(time.perf_counter() - began)
        self.call("cuMemFreeHost", source)
        self.call("cuMemFree_v2", target)
        return COPY_BYTES / min(seconds)
