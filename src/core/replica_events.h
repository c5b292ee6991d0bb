/* Handles what a replica's process sends, and reports why a replica failed. Each event that changes
 * the replica's state is passed on to replica.h. Messages come from user code: none is trusted. */
#pragma once

#include "core/replica.h"

/* Process callbacks. `owner` is a consumer: the first, for the process's own socket and exit. */
extern const struct process_events replica_process_events;
void replica_on_control(void *owner, const char *op, json_t *message);
void replica_on_frame(void *owner, const struct wire_frame *frame);

/* Logs an event that begins with the replica's name. */
void replica_add_event(const struct replica *replica, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

void replica_report_failed_start(struct replica *replica, const char *error, bool is_gpu_memory);

/* Stops a replica that is unfit to serve, and counts a crash. Logs its name followed by `why`. */
void replica_retire(struct replica *replica, const char *why);
