// Vectors of floats as wide as the processor's, and the functions of them that networks need.
// Each function also takes a single float, in a form that the compiler can vectorise in a plain loop.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <utility>

#define EXPORT extern "C" __attribute__((visibility("default"))) int
#define INLINE inline __attribute__((always_inline))

// What an exported function returns.
enum Status { DONE, OUT_OF_MEMORY, INDEX_OUT_OF_RANGE };

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Vec load(const float* from) {
    Vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float* to, Vec x) { memcpy(to, &x, sizeof x); }

template <class T>
INLINE T constant(float value) { return value - T{}; }

INLINE float sum_of_lanes(Vec x) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4], total{};
    memcpy(parts, &x, sizeof x);
#pragma GCC unroll 4
    for (Four part : parts) total += part;
    return (total[0] + total[2]) + (total[1] + total[3]);
}

INLINE int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

// A NaN stays NaN.
template <class T>
INLINE T clamp(T x, float least, float most) {
    x = x < least ? constant<T>(least) : x;
    return x > most ? constant<T>(most) : x;
}

// Adding this rounds a float to a whole number, and leaves that number plus the exponent's bias in its lowest bits.
constexpr float ROUNDER = 12582912.0f + 127.0f;
constexpr float LOG2_E = 1.44269504f;

INLINE Vec power_of_two(Vec rounded) { return (Vec)((Bits)rounded << 23); }

INLINE float power_of_two(float rounded) {
    uint32_t bits;
    memcpy(&bits, &rounded, 4);
    bits <<= 23;
    memcpy(&rounded, &bits, 4);
    return rounded;
}

// exp(x - n ln 2) - 1, by its Taylor series, for the n that is nearest. ln 2 has two parts, of which the first is exact.
template <class T>
INLINE T exp_of_rest_minus_one(T x, T n) {
    T r = x - n * 0.693359375f + n * 2.12194440e-4f, square = r * r;
    T tail = (1.0f / 24 + r * (1.0f / 120)) + square * (1.0f / 720 + r * (1.0f / 5040));  // in pairs, which overlap
    return r + square * ((0.5f + r * (1.0f / 6)) + square * tail);
}

// The power of two is applied in two halves, so that the result overflows and underflows where it should.
template <class T>
INLINE T exponential(T x) {
    x = clamp(x, -105, 89);
    T n = (x * LOG2_E + ROUNDER) - ROUNDER, half = n * 0.5f + ROUNDER;
    return (exp_of_rest_minus_one(x, n) + 1) * power_of_two(half) * power_of_two(n - (half - ROUNDER) + ROUNDER);
}

// Exact near 0. It stops growing at 20, where tanh and ELU have no more use for it.
template <class T>
INLINE T bounded_exp_minus_one(T x) {
    x = clamp(x, -20, 20);
    T rounded = x * LOG2_E + ROUNDER, scale = power_of_two(rounded);
    return scale * exp_of_rest_minus_one(x, rounded - ROUNDER) + (scale - 1);
}

template <class T>
INLINE T hyperbolic_tangent(T x) {
    T grown = bounded_exp_minus_one(x + x);
    return grown / (grown + 2);
}

// The forms above know only float32's bits.
INLINE double exponential(double x) { return __builtin_exp(x); }
INLINE double hyperbolic_tangent(double x) { return __builtin_tanh(x); }

template <class T>
INLINE T sigmoid(T x) { return 1 / (1 + exponential(-x)); }

// GELU's tanh form is x times this, since (1 + tanh z) / 2 is sigmoid 2z.
constexpr float GELU_SLOPE = 1.59576912f, GELU_CUBE = 0.044715f * GELU_SLOPE;

template <class T>
INLINE T gelu_gate(T x) { return sigmoid(x * (GELU_SLOPE + GELU_CUBE * x * x)); }

template <class T>
INLINE T gelu_slope(T x, T gate) { return gate + x * gate * (1 - gate) * (GELU_SLOPE + 3 * GELU_CUBE * x * x); }

template <class T>
INLINE T silu_slope(T x, T gate) { return gate * (1 + x * (1 - gate)); }

INLINE Vec square_root(Vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// While one of these lives, numbers below 1e-38 count as 0. Some processors take a hundred times as long over them.
struct FlushingDenormals {
#if defined(__x86_64__)
    unsigned before = __builtin_ia32_stmxcsr();
    FlushingDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushingDenormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// This thread's working memory, which the next call reuses. Null if there is no room.
inline float* workspace(int64_t floats) {
    static thread_local struct Held {
        float* memory = nullptr;
        int64_t size = 0;
        ~Held() { free(memory); }
    } held;
    if (floats > held.size || !held.memory) {
        free(held.memory);
        held.size = round_up(floats + 1, 1024);
        held.memory = (float*)aligned_alloc(64, held.size * sizeof(float));
    }
    return held.memory;
}
