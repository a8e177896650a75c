"""Logits and weights as integers.

A key orders tokens by logit, and on a tie puts the lower id higher. A mass is a weight in fixed point. A gap (how far
a logit is below the peak) and a lightness (how far a weight is below 1) are floats' bits, and least for the likeliest.
"""

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.intrinsics import exp
from engine_worker.kernels.ir import Expr, index, let

INFINITY_BITS = 0x7F800000
ONE_BITS = 0x3F800000
LOW_31 = 0x7FFFFFFF

NO_KEY = -(2**63) + 1  # below every token's
BAD_KEY = 2**63 - 1  # above every token's, so that a maximum finds any logit that is not finite

MASS_BITS = 39  # after the point
LEAST_EXPONENT = -87  # where the host's exponential becomes 0

# A radix select finds a gap or a lightness of 31 bits in three rounds, of 11, 10 and 10 bits. Top-k's come first.
DIGITS = 3
DIGIT_BITS = 10
TOP_K_ROUND, TOP_P_ROUND, NO_ROUND = 0, DIGITS, 2 * DIGITS


def bits_of(value: Expr) -> Expr:
    return let(T.call_pure_extern("int32", "__float_as_int", value))


def float_of(bits: Expr) -> Expr:
    return let(T.call_pure_extern("float32", "__int_as_float", bits))


def minus_infinity() -> Expr:
    return -float_of(INFINITY_BITS)


def is_finite(value: Expr) -> Expr:
    return (bits_of(value) & LOW_31) < INFINITY_BITS


def key_of(logit: Expr, token: Expr) -> Expr:
    bits = bits_of(logit)
    ordered = T.Select(bits < 0, -(bits & LOW_31), bits)  # both zeros become 0, so they tie
    return let(index(ordered) * index(2**32) + (LOW_31 - token))


def logit_of(key: Expr) -> Expr:
    ordered = let(T.Cast("int32", key >> 32))
    size = float_of(T.max(ordered, -ordered))
    return let(T.Select(ordered < 0, -size, size))


def token_of(key: Expr) -> Expr:
    return let(LOW_31 - (key & LOW_31))


def weight_of(exponent: Expr) -> Expr:
    """For an exponent of at most 0."""
    exponent = let(exponent)
    return let(T.Select(exponent > LEAST_EXPONENT, T.min(exp(exponent), T.float32(1)), T.float32(0)))


def mass_of(weight: Expr) -> Expr:
    """Rounded up, so that every token with any weight can be drawn."""
    return let(index(T.ceil(weight * T.float32(2**MASS_BITS))))


def gap_of(logit: Expr, peak: Expr) -> Expr:
    return bits_of(peak - logit)


def lightness_of(weight: Expr) -> Expr:
    return let(ONE_BITS - bits_of(weight))
