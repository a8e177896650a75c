"""The other instructions, against NumPy, exact arithmetic, and the definitions of CUDA's functions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.cudasim.tests.gpu import Array, Kernel, zeros

pytestmark = pytest.mark.cudasim

LANES = np.arange(32)


def elementwise(statement, *inputs):
    """`statement` sets `d` from the words `a`, `b` and `c`."""
    words = np.zeros((3, inputs[0].nbytes // 4), np.uint32)
    for row, values in zip(words, inputs, strict=False):
        row[:] = values.view(np.uint32)
    body = f"""for (int n = t; n < count; n += 32) {{
      unsigned a = in[n], b = in[count + n], c = in[2 * count + n], d;
      {statement}
      out[n] = d;
    }}"""
    out = zeros(words.shape[1], dtype=np.uint32)
    Kernel("unsigned* in, unsigned* out, int count", body)(Array(words), out, words.shape[1])
    return out.read()


@pytest.mark.parametrize(("form", "dtype"), [("f16x2", np.float16), ("bf16x2", ml_dtypes.bfloat16)])
def test_cvt_rounds_to_even_and_puts_its_first_source_high(form, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, (2, 20_000), np.uint32)
    bits[:, ::2] &= 0xFFFFF000  # many ties
    bits[:, :3] = np.array([np.inf, -0.0, 65520], np.float32).view(np.uint32)
    high, low = bits.view(np.float32)
    pairs = elementwise(f'asm("cvt.rn.{form}.f32 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));', high, low)
    with np.errstate(all="ignore"):
        expected = np.stack([low, high], 1).ravel().astype(dtype)
        expected = np.where(np.isnan(expected), 0x7FFF, expected.view(np.uint16))
    assert np.array_equal(pairs.view(np.uint16), expected)


def nearest_bfloat16(exact):
    unit = Fraction(2) ** (int(np.frexp(float(exact))[1]) - 8)
    return float(round(exact / unit) * unit)


def test_fma_of_bfloat16_pairs_rounds_once():
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 4000)) * 2.0 ** random.integers(-12, 12, (3, 4000))
    # This product lies halfway between two results, so the least addend decides.
    values[:, :4] = [[1.5] * 4, [1 + 2**-7] * 4, [2**-100, -(2**-100), 2**-30, -(2**-30)]]
    values = values.astype(ml_dtypes.bfloat16)
    sums = elementwise('asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));', *values)
    expected = [nearest_bfloat16(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in values.astype(float).T]
    assert sums.view(ml_dtypes.bfloat16).astype(float).tolist() == expected


def test_ex2_flushes_subnormal_results():
    x = np.array([0, 3, -126, -127, -np.inf, np.inf], np.float32)
    powers = elementwise('asm("ex2.approx.ftz.f32 %0, %1;" : "=r"(d) : "r"(a));', x).view(np.float32)
    assert powers.tolist() == [1, 8, 2**-126, 0, 0, np.inf]


def test_a_product_and_a_sum_are_fused_only_when_asked():
    a, c = np.array([1 + 2**-12], np.float32), np.array([-1], np.float32)
    statement = "float x = __uint_as_float(a), y = __uint_as_float(c); d = __float_as_uint({});"
    assert elementwise(statement.format("x * x + y"), a, a, c).view(np.float32) == 2**-11
    assert elementwise(statement.format("fma(x, x, y)"), a, a, c).view(np.float32) == 2**-11 + 2**-24


def test_byte_perm():
    a, b, selectors = np.array([[0x33221100] * 2, [0x77665544] * 2, [0x7140, 0xFFFF089A]], np.uint32)
    assert elementwise("d = __byte_perm(a, b, c);", a, b, selectors).tolist() == [0x77114400, 0x00001122]


def test_ld_global_takes_an_offset():
    statement = 'asm volatile("ld.global.cg.f32 %0, [%1+4];" : "=r"(d) : "l"(in + n));'
    assert elementwise(statement, np.array([5, 6, 7], np.uint32)).tolist() == [6, 7, 0]


def test_cp_async_fills_with_zeros_what_it_does_not_read():
    body = """
      __shared__ int4 tile[3];
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        :: "r"((unsigned)__cvta_generic_to_shared(tile + t)), "l"(t ? in : in + 1000), "r"(8 * t));
      asm volatile("cp.async.commit_group;");
      asm volatile("cp.async.wait_group 0;");
      out[t] = tile[t];"""
    out = zeros(3, 4)
    Kernel("int4* in, int4* out", body)(Array(np.array([1, 2, 3, 4], np.int32)), out, threads=3)
    assert out.read().tolist() == [[0, 0, 0, 0], [1, 2, 0, 0], [1, 2, 3, 4]]


def test_shuffles_and_ballots():
    sources = {
        "__shfl_sync(~0u, v, 35)": np.full(32, 3),
        "__shfl_sync(~0u, v, 2, 8)": LANES // 8 * 8 + 2,
        "__shfl_xor_sync(~0u, v, 5)": LANES ^ 5,
        "__shfl_xor_sync(~0u, v, 16, 16)": LANES % 16,  # a group may read an earlier one, but not a later one
        "__shfl_up_sync(~0u, v, 3)": np.where(LANES >= 3, LANES - 3, LANES),
        "__shfl_down_sync(~0u, v, 3, 16)": np.where(LANES % 16 < 13, LANES + 3, LANES),
        "__shfl_xor_sync(t % 32 < 8 ? 0xFF : ~0xFF, v, 1)": LANES ^ 1,
    }
    others = {"__shfl_xor_sync(~0u, t / 2.0f, 1) * 2": np.arange(64) ^ 1, "__ballot_sync(~0u, t % 4 == 1)": 0x22222222}
    body = "".join(f"out[{64 * n} + t] = {call};" for n, call in enumerate([*sources, *others]))
    out = zeros(len(sources) + len(others), 64, dtype=np.int64)
    Kernel("long long* out", f"long long v = t * 0x100000001LL; {body}")(out, threads=64)
    expected = [*(np.concatenate([lanes, 32 + lanes]) * 0x100000001 for lanes in sources.values()), *others.values()]
    assert np.array_equal(out.read(), np.broadcast_arrays(*expected))


def test_atomics_in_global_and_shared_memory():
    body = """
      __shared__ int total;
      if (t == 0) total = 0;
      __syncthreads();
      atomicAdd(&total, t);
      __syncthreads();
      if (t == 0) atomicAdd(out, (unsigned long long)total << 32);
      atomicMax(out + 1, (unsigned long long)t << 40);
      atomicOr(out + 2, 1ull << t);
      atomicInc((unsigned*)(out + 3), 9u);"""
    out = zeros(4, dtype=np.uint64)
    Kernel("unsigned long long* out", body)(out, blocks=3, threads=64)
    assert out.read().tolist() == [3 * sum(range(64)) << 32, 63 << 40, 2**64 - 1, 3 * 64 % 10]


def test_each_block_finds_nan_in_shared_memory():
    body = """
      __shared__ float fixed[32];
      extern __shared__ float dynamic[];
      out[blockIdx.x * 32 + t] = make_float2(fixed[t], dynamic[t]);
      fixed[t] = dynamic[t] = 1;"""
    out = zeros(3, 32, 2, dtype=np.float32)
    Kernel("float2* out", body)(out, blocks=3, shared_bytes=128)
    assert np.isnan(out.read()).all()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('asm("sin.approx.f32 %0, %0;" : "+f"(x));', "does not know the PTX opcode 'sin.approx.f32'"),
        ('asm("cp.async.commit_group; cp.async.wait_group 0;");', "does not know the PTX opcode"),
        ('asm("cp.async.wait_group %0;" :: "r"(t));', "operands are not what cp.async.wait_group takes"),
        ('asm("ex2.approx.ftz.f32 %0, %1;" : "=h"(x) : "f"(x));', "does not know the constraint"),
        ('asm("ex2.approx.ftz.f32 %0, %0;" :: "f"(x));', "declared as an input"),
    ],
)
def test_ptx_that_is_not_modelled_is_refused(statement, message):
    with pytest.raises(ValueError, match=message):
        Kernel("float x", statement)
