// Matrix products and transposes for matrices that fit in the caches.
#pragma once

#include "vectors.h"

// A tile of the result stays in registers. AVX2 has 16 of those, and the others have 32.
constexpr int TILE_VECTORS = LANES == 8 ? 2 : 4;

// Read one number at a time, so any layout will do.
struct Strided {
    const float* data;
    int64_t row_stride, column_stride;
};

// Read or written a vector at a time, so each row is contiguous, and has room for a whole number of vectors.
struct Padded {
    float* data;
    int64_t row_stride;
};

template <int ROWS, int VECTORS>
__attribute__((noinline)) static void tiles(Padded out, Strided left, Padded right, int64_t count, int64_t depth, bool adds) {
    for (; count; count--, out.data += ROWS * out.row_stride, left.data += ROWS * left.row_stride) {
        Vec sums[ROWS][VECTORS];
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < VECTORS; j++) sums[i][j] = adds ? load(out.data + i * out.row_stride + j * LANES) : Vec{};
        const float *column = left.data, *row = right.data;
        for (int64_t k = 0; k < depth; k++, column += left.column_stride, row += right.row_stride) {
#pragma GCC unroll 8
            for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
                for (int j = 0; j < VECTORS; j++) sums[i][j] += column[i * left.row_stride] * load(row + j * LANES);
        }
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < VECTORS; j++) store(out.data + i * out.row_stride + j * LANES, sums[i][j]);
    }
}

// All rows of a strip of columns: in tall tiles, and what is left in shorter ones.
template <int VECTORS, int ROWS = VECTORS == 1 ? 8 : 6>
static void strip(Padded out, Strided left, Padded right, int64_t rows, int64_t depth, bool adds) {
    if (rows >= ROWS) tiles<ROWS, VECTORS>(out, left, right, rows / ROWS, depth, adds);
    if constexpr (ROWS > 1) {
        int64_t done = rows - rows % ROWS;
        out.data += done * out.row_stride, left.data += done * left.row_stride;
        strip<VECTORS, (ROWS > 4 ? 4 : ROWS / 2)>(out, left, right, rows - done, depth, adds);
    }
}

// out = left @ right, or with `adds`, out += left @ right. Left is [rows, depth], and right is [depth, columns].
static void multiply(Padded out, Strided left, Padded right, int64_t rows, int64_t depth, int64_t columns, bool adds) {
    for (int64_t vectors = round_up(columns, LANES) / LANES; vectors;) {
        int64_t taken = vectors >= TILE_VECTORS ? TILE_VECTORS : vectors >= 2 ? 2 : 1;
        auto run = taken == TILE_VECTORS ? strip<TILE_VECTORS> : taken == 2 ? strip<2> : strip<1>;
        run(out, left, right, rows, depth, adds);
        vectors -= taken, out.data += taken * LANES, right.data += taken * LANES;
    }
}

// With up to this many columns on the right, dot products waste fewer lanes than `multiply`.
constexpr int64_t FEW = LANES / 4;

// out[i * out_stride] = matrix[i] . x, or with `adds`, += that. The matrix's rows and x are contiguous.
static void dot_products(float* out, int64_t out_stride, Strided matrix, const float* x, int64_t rows, int64_t depth, bool adds) {
    int64_t whole = depth - depth % LANES;
    for (int64_t i = 0; i < rows; i++) {
        const float* row = matrix.data + i * matrix.row_stride;
        Vec sums{};
        for (int64_t k = 0; k < whole; k += LANES) sums += load(row + k) * load(x + k);
        float total = sum_of_lanes(sums);
        for (int64_t k = whole; k < depth; k++) total += row[k] * x[k];
        out[i * out_stride] = adds ? out[i * out_stride] + total : total;
    }
}

// Lanes of the two vectors in turn, from their lower halves (FIRST is 0) or their upper ones (FIRST is LANES / 2).
template <int FIRST, size_t... LANE>
INLINE Vec interleave(Vec a, Vec b, std::index_sequence<LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Bits{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Shuffling the two halves of a square together, once for each bit of a lane's number, transposes it.
INLINE void transpose_square(float* to, int64_t to_stride, const float* from, int64_t from_stride) {
    constexpr auto lanes = std::make_index_sequence<LANES>();
    Vec square[LANES], shuffled[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = load(from + i * from_stride);
#pragma GCC unroll 4
    for (int bit = 0; bit < __builtin_ctz(LANES); bit++) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            shuffled[2 * i] = interleave<0>(square[i], square[i + LANES / 2], lanes);
            shuffled[2 * i + 1] = interleave<LANES / 2>(square[i], square[i + LANES / 2], lanes);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = shuffled[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) store(to + i * to_stride, square[i]);
}

// Copy a [rows, columns] matrix of any layout into contiguous rows. No padding is read or written.
__attribute__((noinline)) static void copy(float* to, int64_t to_stride, Strided from, int64_t rows, int64_t columns) {
    if (from.column_stride == 1) {
        for (int64_t i = 0; i < rows; i++) memcpy(to + i * to_stride, from.data + i * from.row_stride, columns * 4);
        return;
    }
    int64_t square_rows = from.row_stride == 1 ? rows - rows % LANES : 0, square_columns = columns - columns % LANES;
    for (int64_t i = 0; i < square_rows; i += LANES)
        for (int64_t j = 0; j < square_columns; j += LANES)
            transpose_square(to + i * to_stride + j, to_stride, from.data + i + j * from.column_stride, from.column_stride);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = i < square_rows ? square_columns : 0; j < columns; j++)
            to[i * to_stride + j] = from.data[i * from.row_stride + j * from.column_stride];
}

// The same, with zeros up to the end of each row's last vector.
static void copy_padded(Padded to, Strided from, int64_t rows, int64_t columns) {
    if (columns % LANES)
        for (int64_t i = 0; i < rows; i++) store(to.data + i * to.row_stride + columns - columns % LANES, Vec{});
    copy(to.data, to.row_stride, from, rows, columns);
}

INLINE Strided transposed(Padded matrix) { return {matrix.data, 1, matrix.row_stride}; }

INLINE Strided strided(Padded matrix) { return {matrix.data, matrix.row_stride, 1}; }
