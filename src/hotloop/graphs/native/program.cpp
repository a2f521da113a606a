// What every program needs: the loop over its calls, a matrix product, and a sort.
#include "products.h"

struct Program {
    struct Call {
        int (*function)(const void*);
        const void* arguments;
    }* calls;
    int64_t length, times;
};

// Stops at the first call that fails.
EXPORT run(const Program* program) {
    for (int64_t time = 0; time < program->times; time++)
        for (int64_t i = 0; i < program->length; i++)
            if (int status = program->calls[i].function(program->calls[i].arguments)) return status;
    return DONE;
}

// `out` is contiguous, and the strides are those from one member of the batch to the next.
struct Products {
    int64_t members, rows, depth, columns, adds;
    float* out;
    Strided left, right;
    int64_t left_stride, right_stride;
};

// For a few rows on the left, which would not repay copying the right matrix.
static int few_products(const Products* p) {
    Strided columns{nullptr, p->right.column_stride, 1};
    for (int64_t member = 0; member < p->members; member++)
        for (int64_t row = 0; row < p->rows; row++) {
            columns.data = p->right.data + member * p->right_stride;
            const float* x = p->left.data + member * p->left_stride + row * p->left.row_stride;
            dot_products(p->out + (member * p->rows + row) * p->columns, 1, columns, x, p->columns, p->depth, p->adds);
        }
    return DONE;
}

// Each panel of the right matrix is copied once into a form that stays in the cache, and meets every row of the left.
EXPORT products(const Products* p) {
    if (p->rows <= FEW && p->left.column_stride == 1 && p->right.row_stride == 1) return few_products(p);
    constexpr int64_t PANEL = 64, MOST_DEPTH = 256;
    float* room = workspace((MOST_DEPTH + p->rows) * PANEL);
    if (!room) return OUT_OF_MEMORY;
    FlushingDenormals flushing;
    Padded panel{room, PANEL};
    for (int64_t member = 0; member < p->members; member++)
        for (int64_t column = 0; column < p->columns; column += PANEL) {
            int64_t width = p->columns - column < PANEL ? p->columns - column : PANEL;
            Padded out{p->out + member * p->rows * p->columns + column, p->columns};
            Padded sums = width % LANES ? Padded{room + MOST_DEPTH * PANEL, PANEL} : out;
            if (width % LANES && p->adds) copy_padded(sums, strided(out), p->rows, width);
            for (int64_t k = 0; k < p->depth; k += MOST_DEPTH) {
                int64_t depth = p->depth - k < MOST_DEPTH ? p->depth - k : MOST_DEPTH;
                Strided left = p->left, right = p->right;
                left.data += member * p->left_stride + k * left.column_stride;
                right.data += member * p->right_stride + k * right.row_stride + column * right.column_stride;
                copy_padded(panel, right, depth, width);
                multiply(sums, left, panel, p->rows, depth, width, p->adds || k);
            }
            if (width % LANES) copy(out.data, out.row_stride, strided(sums), p->rows, width);
        }
    return DONE;
}

// All three are contiguous vectors.
struct Sort {
    const double* values;
    double* sorted;
    int64_t *indices, size;
};

// Bits that are in the same order as the numbers. As in torch, the two zeros are equal, and every NaN comes last.
INLINE uint64_t rank_of(double value) {
    uint64_t bits;
    value += 0.0;
    memcpy(&bits, &value, 8);
    return value != value ? UINT64_MAX : value < 0 ? ~bits : bits | 1ull << 63;
}

// A stable radix sort, a byte at a time, from the least to the greatest. Shuffling by random keys needs it.
EXPORT sort(const Sort* s) {
    struct Entry {
        uint64_t rank;
        int64_t index;
    };
    Entry *entries = (Entry*)workspace(2 * s->size * sizeof(Entry) / sizeof(float)), *moved = entries + s->size;
    if (!entries) return OUT_OF_MEMORY;
    int64_t size = s->size, places[8][256] = {};
    for (int64_t i = 0; i < size; i++) {
        entries[i] = {rank_of(s->values[i]), i};
        for (int byte = 0; byte < 8; byte++) places[byte][uint8_t(entries[i].rank >> 8 * byte)]++;
    }
    for (int byte = 0; byte < 8; byte++, std::swap(entries, moved)) {
        int64_t next = 0;
        for (int64_t& place : places[byte]) next += std::exchange(place, next);
        for (int64_t i = 0; i < size; i++) moved[places[byte][uint8_t(entries[i].rank >> 8 * byte)]++] = entries[i];
    }
    for (int64_t i = 0; i < size; i++) s->sorted[i] = s->values[s->indices[i] = entries[i].index];
    return DONE;
}
