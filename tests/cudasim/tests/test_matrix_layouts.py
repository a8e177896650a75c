"""mma and ldmatrix against the layouts in CUTLASS 4.7's include/cute/atom.

A CuTe layout maps a thread and one of its values to an index. Each of the two is split into digits, lowest first, and
is written here as a (size, stride) for each digit.
"""

import ml_dtypes
import numpy as np
import pytest

from tests.cudasim.tests.gpu import Array, Kernel, fault_of, zeros

pytestmark = pytest.mark.cudasim

# From mma_traits_sm80.hpp. The indices are column-major, in A[m, k], B[n, k] and C[m, n].
A_16_BITS = [(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]  # SM80_16x8x16_F16F16F16F16_TN, and its float32 forms
B_16_BITS = [(4, 16), (8, 1)], [(2, 8), (2, 64)]
A_TF32 = [(4, 16), (8, 1)], [(2, 8), (2, 64)]  # SM80_16x8x8_F32TF32TF32F32_TN
B_TF32 = [(4, 8), (8, 1)], [(2, 32)]
C = [(4, 32), (8, 1)], [(2, 16), (2, 8)]  # SM80_16x8_Row
# From copy_traits_sm75.hpp. The index is a bit of the 32 rows of 128 bits that the lanes name, in their order.
LOADED = [(32, 32)], [(32, 1), (4, 1024)]  # SM75_U32x4_LDSM_N
LOADED_TRANSPOSED = [(4, 256), (8, 16)], [(16, 1), (2, 128), (4, 1024)]  # SM75_U16x8_LDSM_T

MMAS = {
    "m16n8k16.row.col.f32.f16.f16.f32": (16, A_16_BITS, B_16_BITS, np.float16),
    "m16n8k16.row.col.f32.bf16.bf16.f32": (16, A_16_BITS, B_16_BITS, ml_dtypes.bfloat16),
    "m16n8k8.row.col.f32.tf32.tf32.f32": (8, A_TF32, B_TF32, np.float32),
}


def indices(layout):
    """[thread, value]"""

    def offsets(digits):
        sizes, strides = zip(*digits, strict=True)
        return np.dot(strides, np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F"))

    return np.add.outer(*map(offsets, layout))


def fragments(matrix, layout):
    return matrix.ravel("F")[indices(layout)]


def mma_kernel(shape, condition="true"):
    # The operands are numbered in another order than the text's, which is the one that counts.
    body = f"""a += 4 * t, b += 2 * t, c += 4 * t, d += 4 * t;
      if ({condition}) asm volatile("mma.sync.aligned.{shape} "
        "{{%0, %1, %2, %3}}, {{%10, %11, %12, %13}}, {{%8, %9}}, {{%4, %5, %6, %7}};\\n"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(b[0]), "r"(b[1]),
          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));"""
    return Kernel("int* a, int* b, int* c, int* d", body)


@pytest.mark.parametrize("shape", MMAS)
def test_mma(shape):
    depth, a_layout, b_layout, dtype = MMAS[shape]
    random = np.random.default_rng(0)
    # Small integers make every sum exact, in any order.
    a = random.integers(-100, 100, (16, depth)).astype(dtype)
    b = random.integers(-100, 100, (8, depth)).astype(dtype)
    c, d = random.integers(-100, 100, (16, 8)).astype(np.float32), zeros(32, 4, dtype=np.float32)
    mma_kernel(shape)(Array(fragments(a, a_layout)), Array(fragments(b, b_layout)), Array(fragments(c, C)), d)
    assert np.array_equal(d.read(), fragments(a.astype(float) @ b.astype(float).T + c, C))


def test_tf32_ignores_the_low_13_bits():
    a, b = (np.full((32, words), 1 + 2**-10 + 2**-11 + 2**-23, np.float32) for words in (4, 2))
    d = zeros(32, 4, dtype=np.float32)
    mma_kernel("m16n8k8.row.col.f32.tf32.tf32.f32")(Array(a), Array(b), zeros(32, 4), d)
    assert (d.read() == 8 * (1 + 2**-10) ** 2).all()


def test_mma_needs_the_whole_warp():
    kernel = mma_kernel("m16n8k16.row.col.f32.f16.f16.f32", condition="t != 5")
    assert "without all 32 lanes" in fault_of(kernel, *(zeros(32, 4) for _ in range(4)))


@pytest.mark.parametrize(("form", "layout"), [("", LOADED), (".trans", LOADED_TRANSPOSED)], ids=["plain", "transposed"])
def test_ldmatrix(form, layout):
    body = f"""
      __shared__ int4 tile[32];
      tile[places[t]] = rows[t];
      __syncwarp();
      asm volatile("ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {{%0,%1,%2,%3}}, [%4];"
        : "=r"(out[t].x), "=r"(out[t].y), "=r"(out[t].z), "=r"(out[t].w)
        : "r"((unsigned)__cvta_generic_to_shared(tile + places[t])));"""
    random = np.random.default_rng(0)
    rows, out = random.integers(0, 256, (32, 16), np.uint8), zeros(32, 16, dtype=np.uint8)
    Kernel("int4* rows, int* places, int4* out", body)(Array(rows), Array(random.permutation(32).astype(np.int32)), out)
    expected = np.unpackbits(rows, bitorder="little")[indices(layout)]
    assert np.array_equal(np.unpackbits(out.read(), axis=1, bitorder="little"), expected)
