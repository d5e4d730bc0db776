import os
import platform

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import jit
from fastrec_kernels.cpu.maths import exp, tanh
from fastrec_kernels.cpu.matmul import matmul
from fastrec_kernels.cpu.panels import pack, pack_taps, product, sum_transposed
from fastrec_kernels.cpu.vector import (
    buffer,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    padded,
    store,
    total,
    where,
)
from tests.support.processes import run_python

quick = settings(derandomize=True, deadline=None, max_examples=40)
sizes = st.integers(1, 20) | st.sampled_from([31, 48, 64, 81, 97, 200])
depths = sizes | st.just(1100)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) <= 2e-6 * (np.linalg.norm(expected) + 10)


@jit
def functions_of(x, out):
    for j in range(0, len(x), LANES):
        value = load(x, j)
        for row, result in enumerate((exp(value), tanh(value), minimum(maximum(value, -1), 2))):
            store(out, (row, j), result)


def check_functions(x):
    x, out = np.array(x, np.float32), np.empty((3, len(x)), np.float32)
    functions_of(x, out)
    with np.errstate(over="ignore"):
        wide = x.astype(np.float64)
        expected = np.array([np.exp(wide), np.tanh(wide), wide.clip(-1, 2)], np.float32)
    np.testing.assert_allclose(out, expected, rtol=4e-7, atol=3e-38)


def test_functions_are_accurate():
    tiny = np.geomspace(1e-30, 1, 500)
    check_functions([*np.linspace(-100, 100, 20_001), *tiny, *-tiny])


def test_functions_keep_nan_and_infinities():
    check_functions([np.nan, np.inf, -np.inf, 0, 3e38, -3e38, 88.72, 88.73])


@jit
def reductions_of(x):
    value = load(x, 0)
    lowered = where(lane_numbers() < len(x), value, -np.inf)
    return total((2 - value) * value / 4), largest(lowered), buffer(3, 5).ctypes.data % 64


@pytest.mark.parametrize("size", [1, 3, LANES])
def test_a_load_stops_at_the_end_of_its_array(size):
    x = np.append(-np.arange(1, size + 1), np.full(LANES, np.nan)).astype(np.float32)[:size]
    assert reductions_of(x) == (((2 - x) * x / 4).sum(), -1, 0)


@jit
def three_products(a, packed, plain, bias, results):
    columns = len(bias)
    matmul(a, packed, results[0, :-1, :columns], bias)
    matmul(a, plain, results[1, :-1, :columns], None)
    matmul(a, packed, results[2, :-1, :columns], results[2, :-1, :columns])


@quick
@given(rows=sizes | st.just(0), depth=depths, columns=sizes, turned=st.booleans())
def test_matmul_of_any_size_writes_only_its_result(rows, depth, columns, turned):
    a, b, bias = random(rows, depth), random(depth, columns), random(columns)
    results = np.ones((3, rows + 1, columns + LANES), np.float32)
    plain = np.pad(b, ((0, 0), (0, padded(columns) - columns)), constant_values=np.nan)
    three_products(a, pack(np.asfortranarray(b) if turned else b), plain, bias, results)
    for result, start in zip(results, (bias, 0, 1), strict=True):
        assert_close(result[:rows, :columns], a.astype(np.float64) @ b + start)
    assert (results[:, rows:] == 1).all() and (results[:, :, columns:] == 1).all()


@quick
@given(columns=sizes, depth=sizes, taps=st.integers(1, 5))
def test_taps_are_packed_like_matrices(columns, depth, taps):
    weight = random(columns, depth, taps)
    matrices = weight.transpose(2, 1, 0).copy()
    assert np.array_equal(pack_taps(weight, stacked=False), [pack(matrix) for matrix in matrices])
    assert np.array_equal(pack_taps(weight, stacked=True), pack(matrices.reshape(-1, columns)))


@pytest.mark.usefixtures("three_threads")
@quick
@given(rows=sizes, depth=depths, columns=sizes, orders=st.text("CF", min_size=2, max_size=2))
def test_product_in_any_order(rows, depth, columns, orders):
    a, b = random(rows, depth).copy(orders[0]), random(depth, columns).copy(orders[1])
    c, bias, expected = np.empty((rows, columns), np.float32), random(columns), a.astype(np.float64) @ b
    product(a, b, c)
    assert_close(c, expected)
    product(a, b, c, bias)
    product(a, b, c, c)
    assert_close(c, 2 * expected + bias)


@pytest.mark.usefixtures("three_threads")
@quick
@given(count=st.integers(1, 3), rows=sizes, columns=sizes)
def test_sum_transposed(count, rows, columns):
    parts, target = random(count, rows, columns), np.full((columns, rows), np.nan, np.float32)
    sum_transposed(parts, target)
    assert_close(target, parts.sum(0).T)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 CPUs")
@pytest.mark.parametrize(("lanes", "name", "features"), [(8, "haswell", "+avx,+avx2,+fma"), (4, "x86-64", "+sse2")])
def test_narrower_vectors(lanes, name, features):
    if lanes >= LANES:
        pytest.skip("this CPU's own vectors are no wider")
    script = """
        import test_vectors as tests
        tests.test_functions_are_accurate()
        tests.test_functions_keep_nan_and_infinities()
        tests.test_matmul_of_any_size_writes_only_its_result()
        print(tests.LANES)
    """
    done = run_python(script, os.path.dirname(__file__), NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert int(done.stdout) == lanes
