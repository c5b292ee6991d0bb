/* The last quarter of an hour, for the dashboard: who held each GPU, and how each deployment did.
 *
 * A frame is taken every two seconds and kept as the JSON in which it is sent. One that equals the
 * last only lengthens it, so an idle server keeps next to nothing. The format is private. */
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
    size_t first, end; /* They count for ever. */
    size_t bytes;
};

/* Its memory must outlive the loop. */
void history_init(struct history *history, struct deployments *deployments);
void history_fini(struct history *history);

/* Takes `json`, an object. The oldest frames make room for it. */
void history_add(struct history *history, char *json, int64_t now_ms);

/* Adds the frames that ended after `since_ms`, as JSON. */
void history_write(const struct history *history, int64_t since_ms, struct buffer *out);
