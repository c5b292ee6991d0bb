/* Random numbers that a seed replays. Pure. Any value of `state` is a good seed. */
#pragma once

#include <math.h>
#include <stdint.h>

struct random {
    uint64_t state;
};

/* Steele, Lea and Flood's SplitMix64. */
static inline uint64_t random_next(struct random *random)
{
    uint64_t mixed = random->state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

/* Returns a number that is at least 0, and less than 1. */
static inline double random_fraction(struct random *random)
{
    return (double)(random_next(random) >> 11) * 0x1p-53;
}

static inline double random_exponential(struct random *random, double mean)
{
    return -mean * log(1 - random_fraction(random));
}
