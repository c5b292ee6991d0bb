/* Measures how far apart two names are, for "did you mean" in errors. */
#pragma once

#include "base/bytes.h"

/* Returns Levenshtein's distance. It takes time in proportion to the product of the sizes. */
size_t edit_distance(struct bytes a, struct bytes b);
