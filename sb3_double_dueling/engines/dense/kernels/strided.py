"""Sums, products and copies of arrays in any layout."""

from sb3_double_dueling.common.jit import kernel
from sb3_double_dueling.engines.dense.kernels.product import transpose
from sb3_double_dueling.engines.dense.kernels.simd import (
    LANES,
    as_float,
    filled,
    first,
    floats,
    integers,
    load,
    store,
    total,
)


@kernel
def _read(address: int, stride: int, index: int, width: int) -> object:
    return load(address + 4 * index, width - index) if stride else filled(floats(address)[0])


@kernel
def multiply_add(planes: int, n_planes: int, height: int, width: int, strides: int, scale: int) -> None:
    """``out = base + scale * left * right``, on planes of ``height`` rows.

    Where ``out`` has the stride 0, it is ``base`` too, and so adds up the terms along that axis.

    :param planes: for each plane, the addresses of the four
    :param strides: theirs from row to row, and then within a row
    """
    down, across, factor = integers(strides), integers(strides + 32), as_float(scale)
    out_down, base_down, left_down, right_down = down[0], down[1], down[2], down[3]
    out_step, base_step, left_step, right_step = across[0], across[1], across[2], across[3]
    for plane in range(planes, planes + 32 * n_planes, 32):
        out, base, left, right = integers(plane)[0], integers(plane)[1], integers(plane)[2], integers(plane)[3]
        if (out_step | base_step | left_step | right_step) & ~4:
            for row in range(height):
                result, addend = out + row * out_down, base + row * base_down
                one, other = left + row * left_down, right + row * right_down
                for index in range(width):
                    term = factor * floats(one + index * left_step)[0] * floats(other + index * right_step)[0]
                    floats(result + index * out_step)[0] = floats(addend + index * base_step)[0] + term
        elif out_step == 0 and width > 1:
            for row in range(height):
                one, other, sums = left + row * left_down, right + row * right_down, filled(0)
                for index in range(0, width, LANES):
                    terms = _read(one, left_step, index, width) * _read(other, right_step, index, width)
                    sums += first(terms, width - index)
                floats(out + row * out_down)[0] += factor * total(sums)
        elif out_down == 0 and height > 1:
            for top in range(0, height, 64):  # a band at a time, which the cache holds
                for index in range(0, width, LANES):
                    sums = filled(0)
                    for row in range(top, min(top + 64, height)):
                        one, other = left + row * left_down, right + row * right_down
                        sums += _read(one, left_step, index, width) * _read(other, right_step, index, width)
                    store(out + 4 * index, load(out + 4 * index, width - index) + factor * sums, width - index)
        else:
            for row in range(height):
                result, addend = out + row * out_down, base + row * base_down
                one, other = left + row * left_down, right + row * right_down
                for index in range(0, width, LANES):
                    terms = factor * _read(one, left_step, index, width) * _read(other, right_step, index, width)
                    store(result + 4 * index, _read(addend, base_step, index, width) + terms, width - index)


@kernel
def transpose_planes(planes: int, n_planes: int, runs: int, n_runs: int, length: int, stride: int) -> None:
    """:param planes: for each, the address of the result and of the source"""
    for plane in range(planes, planes + 16 * n_planes, 16):
        transpose(integers(plane)[1], runs, n_runs, length, integers(plane)[0], stride)
