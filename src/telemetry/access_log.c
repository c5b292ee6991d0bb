#include "telemetry/access_log.h"

#include "base/log.h"
#include "base/url.h"

#include <unistd.h>

enum { TARGET_BYTES_MAX = 1024 };

void access_log_init(struct access_log *log)
{
    *log = (struct access_log){.sink = sink_new(STDOUT_FILENO)};
}

void access_log_flush(struct access_log *log)
{
    if (buffer_size(&log->lines))
        sink_write(log->sink, buffer_bytes(&log->lines));
    buffer_consume(&log->lines, buffer_size(&log->lines));
}

void access_log_fini(struct access_log *log)
{
    access_log_flush(log);
    buffer_fini(&log->lines);
    sink_free(log->sink);
}

/* Adds the path but hides the query, which may hold a token or a prompt even with no name. */
static void add_target(struct buffer *out, struct bytes target)
{
    struct bytes path, query;

    url_split(target, &path, &query);
    buffer_add_escaped(out, (struct bytes){path.data, units_min(path.size, TARGET_BYTES_MAX)});
    if (query.size)
        buffer_add(out, BYTES("?..."));
}

/* Text and JSON lines have the same fields in the same order, and differ only in separators. */
void access_log_write(struct access_log *log, enum spec_access_log format,
                      const struct access_entry *entry)
{
    if (format == SPEC_LOG_OFF)
        return;

    const struct http_request *request = entry->stream->request;
    struct buffer *out = &log->lines;
    bool is_json = format == SPEC_LOG_JSON || log_is_json();

#define BETWEEN(text, json) buffer_add(out, is_json ? BYTES(json) : BYTES(text))
    BETWEEN("", "{\"time\":\"");
    log_add_time(out);
    BETWEEN(" ", "\",\"client\":\"");
    buffer_add(out, bytes_from(entry->stream->client.host));
    BETWEEN(" \"", "\",\"method\":\"");
    buffer_add_escaped(out, entry->is_call ? BYTES("CALL") : request->method);
    BETWEEN(" ", "\",\"target\":\"");
    add_target(out, request->target);
    BETWEEN("\" ", "\",\"status\":");
    buffer_add_decimal(out, (uint64_t)entry->status);
    BETWEEN(" bytes=", ",\"bytes\":");
    buffer_add_decimal(out, entry->reply_bytes);
    BETWEEN(" queue_ms=", ",\"queue_ms\":");
    buffer_add_ms(out, entry->queue_ns);
    BETWEEN(" run_ms=", ",\"run_ms\":");
    buffer_add_ms(out, entry->run_ns);
    BETWEEN(" app=\"", ",\"app\":\"");
    buffer_add_escaped(out, bytes_from(entry->app ? entry->app : ""));
    BETWEEN("\" deployment=\"", "\",\"deployment\":\"");
    buffer_add_escaped(out, bytes_from(entry->deployment ? entry->deployment : ""));
    BETWEEN("\" request_id=\"", "\",\"request_id\":\"");
    buffer_add_escaped(out, request->id);
    BETWEEN("\"\n", "\"}\n");
#undef BETWEEN
}
