#include "base/edit_distance.h"

#include "base/alloc.h"
#include "base/units.h"

#include <stdlib.h>

size_t edit_distance(struct bytes a, struct bytes b)
{
    size_t *row = alloc_zeroed(b.size + 1, sizeof *row);

    for (size_t j = 0; j <= b.size; j++)
        row[j] = j;
    for (size_t i = 0; i < a.size; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b.size; j++) {
            size_t replaced = diagonal + (a.data[i] != b.data[j]);
            diagonal = row[j + 1];
            row[j + 1] = units_min(replaced, units_min(row[j], row[j + 1]) + 1);
        }
    }
    size_t distance = row[b.size];
    free(row);
    return distance;
}
