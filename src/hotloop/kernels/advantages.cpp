// Generalised advantage estimation, in one pass from the last step to the first.
#include "vectors.h"

// fused_cpu.py fills this in. Every array is [steps, lanes].
struct Rollout {
    float* advantage;
    const float *reward, *value, *next_value;
    const uint8_t *terminated, *ended;
    int64_t steps, lanes;
    double gamma, lam;
};

EXPORT advantages(const Rollout* rollout) {
    const Rollout r = *rollout;
    float gamma = r.gamma, carried = r.gamma * r.lam;
    for (int64_t i = r.steps * r.lanes - 1; i >= 0; i--) {
        bool goes_on = i < (r.steps - 1) * r.lanes && !r.ended[i] && carried > 0;
        float error = r.reward[i] + gamma * (r.terminated[i] ? 0 : r.next_value[i]) - r.value[i];
        r.advantage[i] = goes_on ? error + carried * r.advantage[i + r.lanes] : error;
    }
    return DONE;
}
