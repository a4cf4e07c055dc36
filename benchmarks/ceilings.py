"""The most that this machine can do: loops of nothing but multiply-adds, or nothing but loads."""

import ctypes
import functools
import mmap
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

LOOPS = """
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef float V __attribute__((vector_size(4 * LANES)));
extern "C" double multiply_add(float* x) {
  V sums[12], a = x[0] - V{}, b = x[1] - V{};
  for (int j = 0; j < 12; ++j) sums[j] = x[j] - V{};
  for (int i = 0; i < 10000000; ++i)
    _Pragma("GCC unroll 12") for (int j = 0; j < 12; ++j) sums[j] = sums[j] * a + b;
  for (int j = 0; j < 12; ++j) x[j] = sums[j][j % LANES];
  return 10000000.0 * 12 * LANES;
}
extern "C" void load(const volatile V* x, long bytes) {
  for (long i = 0; i < bytes / sizeof(V); ++i) V unused = x[i];
}
"""


@functools.cache
def compiled():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run(["c++", *flags, "-o", f"{folder}/loop.so"], input=LOOPS.encode(), check=True)
        loops = ctypes.CDLL(f"{folder}/loop.so")
    loops.multiply_add.restype = ctypes.c_double
    loops.load.argtypes = ctypes.c_void_p, ctypes.c_long
    return loops


def multiply_adds(threads):
    """FP32, in GMAC/s."""
    loop = compiled().multiply_add

    def rate(_):
        began = time.perf_counter()
        return loop((ctypes.c_float * 12)(0.5, 1)) / (time.perf_counter() - began) / 1e9

    time.sleep(0.005)  # Until our own threads have stopped spinning.
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))


def plain_read(threads, passes=25):
    """In GB/s, of 1 GB in huge pages. Each thread reads its own part from end to end."""
    load, share = compiled().load, 10**9 // threads // 4096 * 4096
    with mmap.mmap(-1, share * threads, mmap.MAP_PRIVATE) as memory:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def rate(address):
            began = time.perf_counter()
            load(address, share)
            return share / (time.perf_counter() - began) / 1e9

        def median_rate(address):
            return statistics.median(rate(address) for _ in range(passes))

        ctypes.memset(start, 1, len(memory))
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(median_rate, range(start, start + len(memory), share)))
