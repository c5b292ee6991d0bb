#include "cli/bench/tuning.h"

#include "base/units.h"

#define CLEAR_GAIN 1.1       /* The factor by which a later trial must beat the best rate. */
#define GAIN_WORTH_A_GPU 1.5 /* The factor by which the GPU must beat the CPU. */

static bool has_tried(const struct tuning *tuning, const struct tuning_trial *wanted)
{
    for (const struct tuning_trial *at = tuning->trials; at < tuning->trials + tuning->count; at++)
        if (at->on_gpu == wanted->on_gpu && at->batches == wanted->batches &&
            at->replicas == wanted->replicas && at->threads == wanted->threads)
            return true;
    return false;
}

const struct tuning_trial *tuning_best_on(const struct tuning *tuning, bool on_gpu)
{
    const struct tuning_trial *best = NULL;

    for (const struct tuning_trial *at = tuning->trials; at < tuning->trials + tuning->count; at++)
        if (at->on_gpu == on_gpu && at->rate > (best ? CLEAR_GAIN * best->rate : 0))
            best = at;
    return best;
}

const struct tuning_trial *tuning_best(const struct tuning *tuning)
{
    const struct tuning_trial *gpu = tuning_best_on(tuning, true);
    const struct tuning_trial *cpu = tuning_best_on(tuning, false);

    return gpu && (!cpu || gpu->rate >= GAIN_WORTH_A_GPU * cpu->rate) ? gpu : cpu;
}

static bool next_on(const struct tuning *tuning, bool on_gpu, struct tuning_trial *next)
{
    const struct tuning_trial *best = tuning_best_on(tuning, on_gpu);

    *next = (struct tuning_trial){on_gpu, false, 1, tuning->cores};
    if (!best)
        return !has_tried(tuning, next);

    uint32_t more = (uint32_t)units_min(2 * (uint64_t)best->replicas, TUNING_REPLICAS_MAX);
    const struct tuning_trial steps[] = {
        {on_gpu, true, 1, tuning->cores},
        {on_gpu, best->batches, more, (uint32_t)units_max(1, tuning->cores / more)},
        {on_gpu, best->batches, best->replicas, 1},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        *next = steps[i];
        if (!has_tried(tuning, next))
            return true;
    }
    return false;
}

bool tuning_next(const struct tuning *tuning, struct tuning_trial *next)
{
    if (tuning->count == TUNING_TRIALS_MAX)
        return false;
    if (!tuning->has_gpu)
        return next_on(tuning, false, next);

    bool gpus_turn = !tuning->count || !tuning->trials[tuning->count - 1].on_gpu;
    return next_on(tuning, gpus_turn, next) || next_on(tuning, !gpus_turn, next);
}
