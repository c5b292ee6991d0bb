#include "cli/bench/saturation.h"

#include <math.h>

static double best_of(const double *rates, size_t count)
{
    double best = 0;

    for (size_t i = 0; i < count; i++)
        best = fmax(best, rates[i]);
    return best;
}

size_t saturation_find(const double *rates, size_t count)
{
    double enough = 0.9 * best_of(rates, count);
    size_t step = 0;

    while (step + 1 < count && rates[step] < enough)
        step++;
    return step;
}

bool saturation_is_passed(const double *rates, size_t count)
{
    return count > 2 && best_of(rates + count - 2, 2) < 1.05 * best_of(rates, count - 2);
}
