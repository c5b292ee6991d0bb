/* Calls to a driver helper. Each call ends exactly once, by its deadline, and from the loop.
 *
 * A helper is started when a call finds none. A helper that is broken or misses a deadline gets no
 * more calls, and is killed only once its other calls have ended, since an interrupted checkpoint
 * destroys its process's GPU state. A `struct driver` must outlive the loop. */
#pragma once

#include "base/units.h"
#include "process/process.h"

/* The time for a helper to load its library: seconds for each GPU, without persistence mode. */
#define DRIVER_START_NS SECONDS(30)

/* A helper stuck in the driver survives SIGKILL. With this many stuck, no new helper starts. */
enum { DRIVER_DYING_MAX = 8 };

struct driver {
    struct processes *processes;
    const char *role;
    struct driver_helper *helper; /* The helper that takes new calls, or NULL. */
    unsigned dying;               /* Helpers that were killed, and have yet to exit. */
    struct list calls;
    json_int_t last_id;
    uv_timer_t timer;
};

/* `answer` is NULL if the call hung, and then there is an `error`. It has "is_broken" if the helper
 * could not start or has died, which says nothing about the request. Both are borrowed. */
typedef void driver_done(void *context, json_t *answer, const char *error);

void driver_init(struct driver *driver, struct processes *processes, const char *role);

/* Kills the driver's helpers, without running the callbacks of pending calls. */
void driver_fini(struct driver *driver);

/* Sends and frees `request`. The timeout runs from when the helper is ready. `done` may be NULL. */
void driver_call(struct driver *driver, json_t *request, uint64_t timeout_ns, driver_done *done,
                 void *context);

/* Drops the callbacks of the calls for `context`. Their deadlines still apply to the helper. */
void driver_forget(struct driver *driver, const void *context);

/* Has the helper killed as soon as it has no calls. */
void driver_dismiss(struct driver *driver);
