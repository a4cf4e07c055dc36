"""Records native programs directly, for what a test cannot choose through `Ops`."""

import numpy as np

from sapwood.backends.cpu import _native


def build(isa, body, *inputs, threads=2):
    """A program for body(program, *values), where token i stands for row i of each input."""
    device = _native.Device(isa, threads)
    program, values = _native.Program(device, False, False), []
    for x in inputs:
        table = _native.Matrix(device, "F32", *x.shape, [], [])
        table.fill(0, np.ascontiguousarray(x, np.float32).view(np.uint8))
        values.append(program.embed(table, False))
    program.finish(program.output_rows(body(program, *values)))
    return program


def poison(program, page_ids):
    """Fills pages with NaN."""
    for page_id in page_ids:
        program.write_page(page_id, b"\xff" * program.page_bytes())
