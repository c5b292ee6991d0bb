/* One line on standard output for each request. It never blocks the loop. */
#pragma once

#include "base/buffer.h"
#include "base/sink.h"
#include "http/stream.h"
#include "spec/spec.h"

struct access_log {
    struct sink *sink;
    struct buffer lines; /* Waiting for access_log_flush(). */
};

struct access_entry {
    const struct stream *stream;
    const char *app, *deployment; /* NULL if the request was not routed. */
    int status;
    uint64_t reply_bytes, queue_ns, run_ns;
    bool is_call; /* Logged with CALL as its method. */
};

void access_log_init(struct access_log *log);
void access_log_fini(struct access_log *log);

/* Buffers a line, unless `format` is SPEC_LOG_OFF. */
void access_log_write(struct access_log *log, enum spec_access_log format,
                      const struct access_entry *entry);

/* Writes the buffered lines. Call it before the loop sleeps. */
void access_log_flush(struct access_log *log);
