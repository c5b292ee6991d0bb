/* Reads the rates that a server gave to ever more clients. Pure. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The first step that came within a tenth of the best. Beyond it, clients add only waiting. */
size_t saturation_find(const double *rates, size_t count);

/* Whether the last two steps both gained less than a twentieth on those before them. */
bool saturation_is_passed(const double *rates, size_t count);
