#include "base/histogram.h"

enum { STEPS = 16, FIRST_UNIT_NS = 1000, LAST = HISTOGRAM_BUCKETS - 1 };

/* The buckets' inclusive upper ends, in tenths of their power of ten. */
static const uint8_t tenths[STEPS] = {12, 14, 16, 18, 20, 22, 25, 30,
                                      35, 40, 50, 60, 70, 80, 90, 100};

static unsigned bucket_of(uint64_t duration_ns)
{
    uint64_t unit_ns = FIRST_UNIT_NS;
    unsigned first = 1, step = 0;

    if (duration_ns <= 10 * unit_ns)
        return 0;
    for (; first < LAST && duration_ns > 100 * unit_ns; first += STEPS)
        unit_ns *= 10;
    for (unsigned half = STEPS / 2; first < LAST && half; half /= 2)
        step += duration_ns > tenths[step + half - 1] * unit_ns ? half : 0;
    return first + step;
}

static uint64_t end_ns(unsigned bucket)
{
    uint64_t unit_ns = FIRST_UNIT_NS;

    if (bucket == 0)
        return 10 * unit_ns;
    for (; bucket > STEPS; bucket -= STEPS)
        unit_ns *= 10;
    return tenths[bucket - 1] * unit_ns;
}

void histogram_record(struct histogram *histogram, uint64_t duration_ns)
{
    histogram->count++;
    histogram->sum_ns += (double)duration_ns;
    histogram->buckets[bucket_of(duration_ns)]++;
}

void histogram_add(struct histogram *to, const struct histogram *from)
{
    to->count += from->count;
    to->sum_ns += from->sum_ns;
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        to->buckets[i] += from->buckets[i];
}

uint64_t histogram_count_up_to(const struct histogram *histogram, uint64_t bound_ns)
{
    uint64_t count = 0;

    for (unsigned i = 0, last = bucket_of(bound_ns); i <= last; i++)
        count += histogram->buckets[i];
    return count;
}

uint64_t histogram_quantile_ns(const struct histogram *histogram, double share)
{
    double rank = share * (double)histogram->count;

    for (unsigned i = 0; i < LAST; i++) {
        double count = (double)histogram->buckets[i];
        if (count > 0 && rank <= count) {
            uint64_t start_ns = i ? end_ns(i - 1) : 0;
            return start_ns + (uint64_t)((double)(end_ns(i) - start_ns) * rank / count);
        }
        rank -= count;
    }
    return histogram->count ? end_ns(LAST - 1) : 0;
}
