/* The last 15 minutes, for the dashboard: who held each GPU, and each deployment's figures.
 *
 * A frame is recorded every two seconds, as the JSON that the dashboard gets. A frame that equals
 * the last one only extends it, so an idle server stores almost nothing. The format is private. */
#pragma once

#include "base/buffer.h"

#include <uv.h>

enum { HISTORY_FRAMES_MAX = 450, HISTORY_BYTES_MAX = 8 << 20 };

struct history {
    uv_timer_t timer;
    struct deployments *deployments;
    struct history_frame {
        int64_t from_ms, to_ms; /* Since 1970. */
        char *json;
    } frames[HISTORY_FRAMES_MAX];
    size_t first, end; /* Indexes into `frames`, modulo its length. They never wrap. */
    size_t bytes;      /* The size of all the JSON. */
};

/* Starts recording a frame every two seconds. `history` must outlive the event loop. */
void history_init(struct history *history, struct deployments *deployments);
void history_fini(struct history *history);

/* Adds a frame, dropping the oldest if need be. Takes `json`, the text of an object. */
void history_add(struct history *history, char *json, int64_t now_ms);

/* Writes the frames that ended after `since_ms`, as JSON. */
void history_write(const struct history *history, int64_t since_ms, struct buffer *out);
