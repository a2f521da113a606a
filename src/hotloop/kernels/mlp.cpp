// An MLP's whole forward pass, and its whole backward pass, on one core.
//
// The rows go through all layers a block at a time, so that activations stay in the cache. A block is held as
// [features, rows], and a vector is one feature of several rows. So weights are read where they are, in either layout,
// no width needs padding, and LayerNorm never adds across a vector.
#include "products.h"

constexpr int64_t BLOCK = 64, MOST_LAYERS = 8;

enum Activation : int64_t { RELU, TANH, ELU, SILU, GELU };
enum Norm : int64_t { NO_NORM, BEFORE_ACTIVATION, AFTER_ACTIVATION };

// fused_cpu.py fills this in.
struct Pass {
    int64_t members, layers;
    Activation activation;
    Norm norm;
    double eps;
    int64_t inputs_first, saved_width, widths[MOST_LAYERS + 1];
    int64_t rows;
    Strided given;  // the inputs going forward, and the outputs' gradient going backward
    int64_t member_stride;
    float* result;  // the outputs going forward, and the inputs' gradient going backward, which may be null
    float* saved;   // null in a forward pass that no backward pass follows
    int64_t wants_parameter_gradients;
    float* parameters[];  // and after them, their gradients
};

// One member's part of a layer's parameters, or of their gradients.
struct Parameters {
    float *weight, *bias, *norm_weight, *norm_bias;
};

// Where a hidden layer's values are, within what is saved of a block. Each is [features, BLOCK].
struct Saved {
    float *output, *slope, *normalized, *inverse_deviation;
};

static bool has_norm(const Pass& p, int64_t layer) { return p.norm != NO_NORM && layer < p.layers - 1; }

static Parameters parameters_of(const Pass& p, int64_t member, int64_t layer, bool gradients = false) {
    int64_t each = p.norm == NO_NORM ? 2 : 4, inputs = p.widths[layer], outputs = p.widths[layer + 1];
    float* const* own = p.parameters + layer * each + (gradients ? (p.layers - 1) * each + 2 : 0);
    Parameters found{own[0] + member * inputs * outputs, own[1] + member * outputs};
    if (has_norm(p, layer)) found.norm_weight = own[2] + member * outputs, found.norm_bias = own[3] + member * outputs;
    return found;
}

// The inputs come first. The slopes of ReLU and tanh follow from their outputs, if those are the layer's.
static Saved saved_of(const Pass& p, float* block, int64_t layer) {
    bool keeps_slope = p.norm == AFTER_ACTIVATION || (p.activation != RELU && p.activation != TANH);
    Saved found{block};
    float* next = block + p.widths[0] * BLOCK;
    auto take = [&](int64_t features) { return std::exchange(next, next + features * BLOCK); };
    for (int64_t i = 0; i <= layer; i++) {
        found.output = take(p.widths[i + 1]);
        if (keeps_slope) found.slope = take(p.widths[i + 1]);
        if (p.norm != NO_NORM) found.normalized = take(p.widths[i + 1]), found.inverse_deviation = take(1);
    }
    return found;
}

// Calls visit(feature, offset) for each vector of a block.
template <class Visit>
INLINE void each_vector(int64_t features, int64_t rows, Visit visit) {
    for (int64_t feature = 0; feature < features; feature++)
        for (int64_t row = 0; row < rows; row += LANES) visit(feature, feature * BLOCK + row);
}

static void add_bias(float* x, const float* bias, int64_t features, int64_t rows) {
    each_vector(features, rows, [=](int64_t feature, int64_t at) { store(x + at, load(x + at) + bias[feature]); });
}

// In place, after adding the bias if there is one. The slope is written only if there is room for it.
static void activate(Activation kind, float* x, const float* bias, float* slope, int64_t features, int64_t rows) {
    auto apply = [&](auto function) {
        each_vector(features, rows, [=](int64_t feature, int64_t at) {
            auto [value, derivative] = function(load(x + at) + (bias ? bias[feature] : 0.0f));
            store(x + at, value);
            if (slope) store(slope + at, derivative);
        });
    };
    const Vec zero{}, one = constant<Vec>(1);
    switch (kind) {
        case RELU:
            return apply([&](Vec z) { return std::pair(z < 0 ? zero : z, z <= 0 ? zero : one); });
        case TANH:
            return apply([&](Vec z) { Vec y = hyperbolic_tangent(z); return std::pair(y, 1 - y * y); });
        case ELU:
            return apply([&](Vec z) { Vec y = bounded_exp_minus_one(z); return std::pair(z <= 0 ? y : z, z <= 0 ? y + 1 : one); });
        case SILU:
            return apply([&](Vec z) { Vec gate = sigmoid(z); return std::pair(z * gate, silu_slope(z, gate)); });
        case GELU:
            return apply([&](Vec z) { Vec gate = gelu_gate(z); return std::pair(z * gate, gelu_slope(z, gate)); });
    }
}

// ReLU selects instead of multiplying, as torch's does, so that it stops an infinite gradient too.
static void activate_backward(Activation kind, float* gradient, Saved saved, int64_t features, int64_t rows) {
    const float* known = saved.slope ? saved.slope : saved.output;
    auto apply = [&](auto function) {
        each_vector(features, rows, [=](int64_t, int64_t at) { store(gradient + at, function(load(gradient + at), load(known + at))); });
    };
    if (kind == RELU) apply([](Vec g, Vec y) { return y <= 0 ? Vec{} : g; });
    else if (saved.slope) apply([](Vec g, Vec slope) { return g * slope; });
    else apply([](Vec g, Vec y) { return g * (1 - y * y); });
}

static void normalize(Saved saved, Parameters own, float eps, int64_t features, int64_t rows) {
    for (int64_t row = 0; row < rows; row += LANES) {
        float* x = saved.output + row;
        Vec mean{}, variance{};
        for (int64_t i = 0; i < features; i++) mean += load(x + i * BLOCK);
        mean /= (float)features;
        for (int64_t i = 0; i < features; i++) variance += (load(x + i * BLOCK) - mean) * (load(x + i * BLOCK) - mean);
        Vec scale = 1 / square_root(variance / (float)features + eps);
        store(saved.inverse_deviation + row, scale);
        for (int64_t i = 0; i < features; i++) {
            Vec normalized = (load(x + i * BLOCK) - mean) * scale;
            store(saved.normalized + row + i * BLOCK, normalized);
            store(x + i * BLOCK, normalized * own.norm_weight[i] + own.norm_bias[i]);
        }
    }
}

static void normalize_backward(float* gradient, Saved saved, const float* weight, int64_t features, int64_t rows) {
    for (int64_t row = 0; row < rows; row += LANES) {
        float *g = gradient + row, *normalized = saved.normalized + row;
        Vec mean{}, along{}, scale = load(saved.inverse_deviation + row);
        for (int64_t i = 0; i < features; i++) {
            Vec inner = load(g + i * BLOCK) * weight[i];
            mean += inner, along += inner * load(normalized + i * BLOCK);
        }
        mean /= (float)features, along /= (float)features;
        for (int64_t i = 0; i < features; i++)
            store(g + i * BLOCK, (load(g + i * BLOCK) * weight[i] - mean - load(normalized + i * BLOCK) * along) * scale);
    }
}

// As [outputs, inputs].
static Strided weight_matrix(const Pass& p, const float* weight, int64_t layer) {
    return p.inputs_first ? Strided{weight, 1, p.widths[layer + 1]} : Strided{weight, p.widths[layer], 1};
}

static void read_block(const Pass& p, float* block, int64_t member, int64_t first, int64_t features, int64_t rows) {
    const float* start = p.given.data + member * p.member_stride + first * p.given.row_stride;
    copy_padded({block, BLOCK}, {start, p.given.column_stride, p.given.row_stride}, features, rows);
}

static void write_block(const Pass& p, float* block, int64_t member, int64_t first, int64_t features, int64_t rows) {
    copy(p.result + (member * p.rows + first) * features, features, transposed({block, BLOCK}), rows, features);
}

static float* saved_block(const Pass& p, int64_t member, int64_t first) {
    return p.saved + (member * round_up(p.rows, BLOCK) + first) * p.saved_width;
}

// `spare` has room for one row of inputs.
static void apply_weight(float* out, Strided weight, float* x, float* spare, int64_t outputs, int64_t inputs, int64_t rows) {
    if (rows > FEW || weight.column_stride != 1 || inputs < 4 * LANES)
        return multiply({out, BLOCK}, weight, {x, BLOCK}, outputs, inputs, rows, false);
    for (int64_t i = 0; i < outputs; i++) store(out + i * BLOCK, Vec{});
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < inputs; i++) spare[i] = x[i * BLOCK + row];
        dot_products(out + row, BLOCK, weight, spare, outputs, inputs, false);
    }
}

EXPORT mlp_forward(const Pass* pass) {
    const Pass& p = *pass;
    int64_t last = p.layers - 1, outputs = p.widths[p.layers];
    float* room = workspace((outputs + p.saved_width) * BLOCK + p.saved_width);
    if (!room) return OUT_OF_MEMORY;
    float* spare = room + (outputs + p.saved_width) * BLOCK;
    FlushingDenormals flushing;
    for (int64_t member = 0; member < p.members; member++)
        for (int64_t first = 0; first < p.rows; first += BLOCK) {
            int64_t rows = p.rows - first < BLOCK ? p.rows - first : BLOCK;
            float *block = p.saved ? saved_block(p, member, first) : room + outputs * BLOCK, *x = block;
            read_block(p, x, member, first, p.widths[0], rows);
            for (int64_t layer = 0; layer <= last; layer++) {
                Parameters own = parameters_of(p, member, layer);
                Saved saved = layer < last ? saved_of(p, block, layer) : Saved{room};
                int64_t width = p.widths[layer + 1];
                apply_weight(saved.output, weight_matrix(p, own.weight, layer), x, spare, width, p.widths[layer], rows);
                x = saved.output;
                bool adds_bias_first = layer == last || p.norm == BEFORE_ACTIVATION;
                if (adds_bias_first) add_bias(x, own.bias, width, rows);
                if (layer == last) break;
                if (p.norm == BEFORE_ACTIVATION) normalize(saved, own, p.eps, width, rows);
                activate(p.activation, x, adds_bias_first ? nullptr : own.bias, p.saved ? saved.slope : nullptr, width, rows);
                if (p.norm == AFTER_ACTIVATION) normalize(saved, own, p.eps, width, rows);
            }
            write_block(p, x, member, first, outputs, rows);
        }
    return DONE;
}

// Adds each feature's gradient, times `factor` if there is one, over the rows. `sums` has a vector for each feature.
static void add_rows(float* sums, const float* gradient, const float* factor, int64_t features, int64_t rows, bool adds) {
    Vec lane;
    for (int i = 0; i < LANES; i++) lane[i] = i;
    for (int64_t feature = 0; feature < features; feature++) {
        Vec total = adds ? load(sums + feature * LANES) : Vec{};
        for (int64_t row = 0, at = feature * BLOCK; row < rows; row += LANES, at += LANES) {
            Vec term = factor ? load(gradient + at) * load(factor + at) : load(gradient + at);
            total += lane < (float)(rows - row) ? term : Vec{};  // the padding may hold NaN
        }
        store(sums + feature * LANES, total);
    }
}

// A weight's gradient is summed over the blocks with one of its two sides along the vectors. That is the side that is
// contiguous in the weight, unless it is too short to fill them.
struct WeightSum {
    int64_t rows, columns;
    bool is_transposed, has_inputs_along_vectors;

    WeightSum(const Pass& p, int64_t layer) {
        rows = p.widths[layer + !p.inputs_first], columns = p.widths[layer + p.inputs_first];
        is_transposed = columns < LANES && rows > columns;
        if (is_transposed) std::swap(rows, columns);
        has_inputs_along_vectors = is_transposed == bool(p.inputs_first);
    }

    bool is_in_place() const { return !is_transposed && columns % LANES == 0; }

    int64_t stride() const { return round_up(columns, LANES); }

    int64_t room() const { return is_in_place() ? 0 : rows * stride(); }
};

// Room for the sums of one layer: its weight's, and then a vector for each entry of its other parameters.
static int64_t room_for_sums(const Pass& p, int64_t layer) {
    return WeightSum(p, layer).room() + (has_norm(p, layer) ? 3 : 1) * p.widths[layer + 1] * LANES;
}

static Parameters sums_of(const Pass& p, float* room, int64_t member, int64_t layer) {
    for (int64_t i = 0; i < layer; i++) room += room_for_sums(p, i);
    WeightSum shape(p, layer);
    float *weight = shape.is_in_place() ? parameters_of(p, member, layer, true).weight : room, *bias = room + shape.room();
    return {weight, bias, bias + p.widths[layer + 1] * LANES, bias + 2 * p.widths[layer + 1] * LANES};
}

static void add_weight_gradient(WeightSum shape, float* sum, float* gradient, float* inputs, float* spare, int64_t rows, bool adds) {
    Padded along{shape.has_inputs_along_vectors ? inputs : gradient, BLOCK};
    Padded across{shape.has_inputs_along_vectors ? gradient : inputs, BLOCK};
    Padded by_row{spare, shape.stride() + LANES};  // a stride of a power of two would crowd a few sets of the cache
    copy_padded(by_row, transposed(along), rows, shape.columns);
    multiply({sum, shape.stride()}, strided(across), by_row, shape.rows, rows, shape.columns, adds);
}

static void write_gradients(const Pass& p, float* room, int64_t member, int64_t layer) {
    Parameters sums = sums_of(p, room, member, layer), out = parameters_of(p, member, layer, true);
    WeightSum shape(p, layer);
    Padded weight{sums.weight, shape.stride()};
    if (shape.is_transposed) copy(out.weight, shape.rows, transposed(weight), shape.columns, shape.rows);
    else if (!shape.is_in_place()) copy(out.weight, shape.columns, strided(weight), shape.rows, shape.columns);
    for (int64_t i = 0; i < p.widths[layer + 1]; i++) {
        out.bias[i] = sum_of_lanes(load(sums.bias + i * LANES));
        if (!has_norm(p, layer)) continue;
        out.norm_weight[i] = sum_of_lanes(load(sums.norm_weight + i * LANES));
        out.norm_bias[i] = sum_of_lanes(load(sums.norm_bias + i * LANES));
    }
}

EXPORT mlp_backward(const Pass* pass) {
    const Pass& p = *pass;
    int64_t last = p.layers - 1, widest = 0, all_sums = 0;
    for (int64_t i = 0; i <= p.layers; i++) widest = p.widths[i] > widest ? p.widths[i] : widest;
    for (int64_t layer = 0; layer <= last; layer++) all_sums += room_for_sums(p, layer);
    int64_t block_size = (round_up(widest, LANES) + LANES) * BLOCK;
    float* room = workspace(2 * block_size + all_sums);
    if (!room) return OUT_OF_MEMORY;
    FlushingDenormals flushing;
    bool learns = p.wants_parameter_gradients;
    float *gradient = room, *spare = room + block_size, *room_of_sums = room + 2 * block_size;
    for (int64_t member = 0; member < p.members; member++) {
        for (int64_t first = 0; first < p.rows; first += BLOCK) {
            int64_t rows = p.rows - first < BLOCK ? p.rows - first : BLOCK;
            float* block = saved_block(p, member, first);
            read_block(p, gradient, member, first, p.widths[p.layers], rows);
            for (int64_t layer = last; layer >= 0; layer--) {
                Parameters own = parameters_of(p, member, layer), sums = learns ? sums_of(p, room_of_sums, member, layer) : own;
                int64_t width = p.widths[layer + 1];
                if (layer < last) {
                    Saved saved = saved_of(p, block, layer);
                    if (p.norm != AFTER_ACTIVATION) activate_backward(p.activation, gradient, saved, width, rows);
                    if (p.norm != NO_NORM && learns) {
                        add_rows(sums.norm_weight, gradient, saved.normalized, width, rows, first > 0);
                        add_rows(sums.norm_bias, gradient, nullptr, width, rows, first > 0);
                    }
                    if (p.norm != NO_NORM) normalize_backward(gradient, saved, own.norm_weight, width, rows);
                    if (p.norm == AFTER_ACTIVATION) activate_backward(p.activation, gradient, saved, width, rows);
                }
                if (learns) {
                    float* inputs = saved_of(p, block, layer - 1).output;
                    add_rows(sums.bias, gradient, nullptr, width, rows, first > 0);
                    add_weight_gradient(WeightSum(p, layer), sums.weight, gradient, inputs, spare, rows, first > 0);
                }
                if (layer == 0 && !p.result) break;
                Strided weight = weight_matrix(p, own.weight, layer);
                std::swap(weight.row_stride, weight.column_stride);
                multiply({spare, BLOCK}, weight, {gradient, BLOCK}, p.widths[layer], width, rows, false);
                std::swap(gradient, spare);
            }
            if (p.result) write_block(p, gradient, member, first, p.widths[0], rows);
        }
        for (int64_t layer = 0; learns && layer <= last; layer++) write_gradients(p, room_of_sums, member, layer);
    }
    return DONE;
}
