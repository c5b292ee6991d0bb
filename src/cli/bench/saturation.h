/* Finds the saturation point (the "knee") in the rates of steps with ever more clients. Pure. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Returns the first step within 10% of the best rate. Beyond it, more clients only add waiting. */
size_t saturation_find(const double *rates, size_t count);

/* Returns whether the last two steps both gained less than 5% on the best before them. */
bool saturation_is_passed(const double *rates, size_t count);
