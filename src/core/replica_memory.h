/* One replica's host memory, as the plan has it: from surveys, and from quick looks between them.
 *
 * A look reads the count of the process's anonymous pages, which costs microseconds. Pages that it
 * has gained or lost since the last survey are its own. */
#pragma once

#include <stdbool.h>

struct memory_use;
struct replica;

/* It has just loaded. Its first survey may come only after its first requests. */
void gauge_note_loaded(struct replica *replica);

/* It must have been awake since before the survey began. */
void gauge_note_survey(struct replica *replica, const struct memory_use *use);

/* Returns whether there is news. */
bool gauge_look(struct replica *replica);
