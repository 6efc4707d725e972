"""The kernels that all operations share, against NumPy, with guards around every buffer."""

import numpy as np
import pytest
from guards import guarded
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_double_dueling.engines.dense import elementwise
from sb3_double_dueling.engines.dense.crew import Job
from sb3_double_dueling.engines.dense.matrices import Matrix, product
from sb3_double_dueling.engines.dense.tape import Tape

# Around the sizes of a vector, a block and a tile.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 49, 63, 64, 65, 127, 129, 257, 600])
THREADS, SEEDS = st.integers(1, 3), st.integers(0, 2**32)


def scattered(allocate, stream, shape, gaps=True, steps=(1,)):
    """Random numbers in a random layout, with NaN in any gaps. Returns them, and the memory that they lie in."""
    order = stream.permutation(len(shape))
    margins, strides = stream.choice([0, 0, 3] if gaps else [0], len(shape)), stream.choice(steps, len(shape))
    memory = allocate(*(int(shape[axis] * strides[axis] + margins[axis]) for axis in order))
    memory[...] = np.nan
    cuts = [slice(margin, None, stride) for margin, stride in zip(margins, strides, strict=True)]
    array = memory.transpose(np.argsort(order))[tuple(cuts)]
    array[...] = stream.normal(size=shape)
    return array, memory


def run(tape):
    Job(tape, tape.threads).run()


@settings(max_examples=300)
@given(SIZES, SIZES, SIZES, st.sampled_from([1, 0.5, 0.05, 0]), st.sampled_from(["add", "zero", "row"]), THREADS, SEEDS)
def test_product(height, depth, width, density, start, threads, seed):
    stream, tape = np.random.default_rng(seed), Tape(threads)
    with guarded() as allocate:
        left, right = (scattered(allocate, stream, shape)[0] for shape in ((height, depth), (depth, width)))
        left *= stream.random(left.shape) < density
        out, memory = scattered(allocate, stream, (height, width))
        row = scattered(allocate, stream, (width,))[0]
        expected = {"add": out, "zero": 0, "row": row}[start] + left.astype(float) @ right
        product(tape, *map(Matrix.of, (left, right, out)), {"add": None, "zero": 0, "row": row}[start])
        run(tape)
    np.testing.assert_allclose(out, expected, atol=2e-4)
    assert np.isnan(memory).sum() == memory.size - out.size


@pytest.mark.parametrize("density", [1, 0.02])
def test_a_nan_in_the_left_factor_spoils_its_row_alone(density):
    stream, tape = np.random.default_rng(0), Tape()
    left, right = (stream.random((40, 70)) < density).astype(np.float32), np.ones((70, 50), np.float32)
    left[3, 69], out = np.nan, np.zeros((40, 50), np.float32)
    product(tape, *map(Matrix.of, (left, right, out)), 0)
    run(tape)
    np.testing.assert_array_equal(out, left @ right)


@settings(max_examples=300)
@given(st.lists(SIZES, min_size=1, max_size=4).filter(lambda sizes: np.prod(sizes) < 50_000), THREADS, SEEDS)
def test_sums_products_and_copies(shape, threads, seed):
    stream, tape = np.random.default_rng(seed), Tape(threads)
    with guarded() as allocate:

        def operand(shares_axes):
            own = [length if stream.random() < shares_axes else 1 for length in shape]
            return scattered(allocate, stream, own, steps=(1, 1, 1, 2))

        (out, memory), (left, _), (right, _), (copied, other) = operand(0.7), operand(1), operand(0.6), operand(1)
        summed = tuple(axis for axis, length in enumerate(out.shape) if length == 1)
        base = out if seed % 2 else 0.5
        expected = base + 3 * (left.astype(float) * right).sum(summed, keepdims=True)
        elementwise.multiply_add(tape, out, base, left, right, 3.0)
        elementwise.copy(tape, copied, left)
        run(tape)
    np.testing.assert_allclose(out, expected, atol=1e-5 * left.size / out.size + 1e-5, rtol=1e-5)
    np.testing.assert_array_equal(copied, left)
    assert np.isnan(memory).sum() == memory.size - out.size and np.isnan(other).sum() == other.size - copied.size


def test_the_guards_notice_one_float_too_many():
    with pytest.raises(AssertionError, match="outside"), guarded() as allocate:
        elementwise.copy(tape := Tape(), np.lib.stride_tricks.as_strided(allocate(5), (6,)), 1.0)
        run(tape)
