/* One line on standard output for each request. It never blocks the loop. */
#pragma once

#include "base/sink.h"
#include "http/h1/connection.h"
#include "spec/spec.h"

struct access_log {
    struct sink *sink;
    struct buffer lines; /* Of this turn of the loop. */
    time_t second;
    char second_text[32];
};

struct access_entry {
    const struct connection *connection;
    const char *app, *deployment; /* NULL if it reached none. */
    int status;
    uint64_t reply_bytes, queue_ns, run_ns;
};

void access_log_init(struct access_log *log);
void access_log_fini(struct access_log *log);
void access_log_write(struct access_log *log, enum spec_access_log format,
                      const struct access_entry *entry);

/* Call before the loop sleeps. */
void access_log_flush(struct access_log *log);
