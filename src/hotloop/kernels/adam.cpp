// The gradient's norm, clipping and AdamW's step, for all of an optimiser's groups.
#include "vectors.h"

// fused_cpu.py fills this in.
struct Step {
    float *steps, *norm;
    int64_t* failures;
    const bool* unless;  // may be null
    double beta1, beta2, eps, max_norm;
    int64_t clips_each_group, groups;
    struct Group {
        float *weights, *gradient, *mean, *square;
        const float* lr;  // null leaves the group as it is
        int64_t size;
        double lr_factor, weight_decay;
    } group[];
};

// Short stretches are summed in float32, and those sums in float64, so that rounding does not build up.
static double sum_of_squares(const float* x, int64_t size) {
    constexpr int64_t STRETCH = 1024;
    double total = 0;
    for (int64_t first = 0; first < size; first += STRETCH) {
        int64_t end = first + STRETCH < size ? first + STRETCH : size;
        float part = 0;
#pragma omp simd reduction(+ : part)
        for (int64_t i = first; i < end; i++) part += x[i] * x[i];
        total += part;
    }
    return total;
}

EXPORT adam_step(const Step* s) {
    FlushingDenormals flushing;
    double total = 0;
    for (int64_t g = 0; g < s->groups; g++) total += sum_of_squares(s->group[g].gradient, s->group[g].size);
    float norm = *s->norm = __builtin_sqrtf((float)total);
    bool failed = !(norm < __builtin_inff());
    *s->failures += failed;
    if (failed || (s->unless && *s->unless)) return DONE;

    double steps = *s->steps += 1;
    double mean_correction = 1 - __builtin_pow(s->beta1, steps);
    float root_correction = 1 / __builtin_sqrt(1 - __builtin_pow(s->beta2, steps));
    float mean_rate = 1 - s->beta1, square_rate = 1 - s->beta2, beta2 = s->beta2, eps = s->eps;
    for (int64_t g = 0; g < s->groups; g++) {
        const Step::Group group = s->group[g];
        if (!group.lr) continue;
        double own_norm = s->clips_each_group ? __builtin_sqrt(sum_of_squares(group.gradient, group.size)) : norm;
        double lr = *group.lr * group.lr_factor;
        float clipping = own_norm > s->max_norm ? s->max_norm / own_norm : 1;
        float step_size = lr / mean_correction, kept = 1 - lr * group.weight_decay;
#pragma omp simd
        for (int64_t i = 0; i < group.size; i++) {
            float gradient = group.gradient[i] * clipping;
            float mean = group.mean[i] += mean_rate * (gradient - group.mean[i]);
            float square = group.square[i] = beta2 * group.square[i] + square_rate * gradient * gradient;
            group.weights[i] = kept * group.weights[i] - step_size * mean / (__builtin_sqrtf(square) * root_correction + eps);
        }
    }
    return DONE;
}
