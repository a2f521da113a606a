// Torch's functions of single numbers, for generated loops. NaN is treated as torch treats it.
#pragma once

#include "vectors.h"

constexpr float INFINITE = __builtin_inff();

#define FROM_LIBM(name)                                         \
    INLINE float name##_of(float x) { return __builtin_##name##f(x); } \
    INLINE double name##_of(double x) { return __builtin_##name(x); }
FROM_LIBM(log)
FROM_LIBM(log1p)
FROM_LIBM(expm1)
FROM_LIBM(sqrt)
FROM_LIBM(sin)
FROM_LIBM(cos)
FROM_LIBM(floor)
FROM_LIBM(ceil)

INLINE float power(float x, float y) { return __builtin_powf(x, y); }
INLINE double power(double x, double y) { return __builtin_pow(x, y); }

template <class T>
INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }

template <class T>
INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }

// Adding 0 turns -0 into 0.
template <class T>
INLINE T magnitude(T x) { return x < 0 ? -x : x + 0; }

INLINE float truncated_remainder(float a, float b) { return __builtin_fmodf(a, b); }
INLINE double truncated_remainder(double a, double b) { return __builtin_fmod(a, b); }
template <class T>
INLINE T truncated_remainder(T a, T b) { return a % b; }

// With the sign of the divisor, as in Python.
template <class T>
INLINE T modulo(T a, T b) {
    T rest = truncated_remainder(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// From the nearer end, so that both ends are exact.
template <class T>
INLINE T between(T start, T end, T weight) {
    return magnitude(weight) < 0.5f ? start + weight * (end - start) : end + (weight - 1) * (end - start);
}
