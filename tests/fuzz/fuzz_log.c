/* A saved log. Whatever it holds, the requests that are read from it have times that can be added.
 * And with the same bytes as a request's target and id, the line that we write reads back as it was
 * meant: a client cannot forge a field or a line. */
#include "cli/simulate/log_file.h"
#include "fuzz.h"
#include "http/request_id.h"
#include "telemetry/access_log.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static struct trace read_trace(struct bytes input)
{
    int fd = memfd_create("log", 0);
    ssize_t written = write(fd, input.data, input.size);
    struct trace trace = {0};
    char path[32];

    assert(written == (ssize_t)input.size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    log_file_read(path, &trace);
    close(fd);
    return trace;
}

static bool read_as_file(struct bytes input)
{
    struct trace trace = read_trace(input);
    bool has_any = trace.count;
    if (has_any)
        trace_finish(&trace);
    for (size_t i = 0; i < trace.count; i++) {
        const struct trace_request *request = &trace.requests[i];
        assert(request->arrived_ns >= (i ? request[-1].arrived_ns : 0));
        assert(request->arrived_ns < INT64_MAX && request->run_ns <= SECONDS(31 * 86400));
        assert(request->deployment < trace.name_count);
    }
    trace_fini(&trace);
    return has_any;
}

static void write_and_read(struct bytes input, enum spec_access_log format)
{
    struct http_request *request = &(struct http_request){0};
    struct stream stream = {.request = request, .client.host = "127.0.0.1"};
    struct request_id id = {0};
    struct access_entry entry = {&stream, "a \"b\"", "c", 200, 5, MS(1), MS(2)};
    struct access_log log = {0};

    request->method = BYTES("GET");
    request_id_adopt(&id, fuzz_take_until(&input, '\n'));
    request->id = (struct bytes){id.text, id.size};
    request->target = input;
    for (size_t i = 0; i < input.size; i++)
        if (!input.data[i] ||
            (uint8_t)input.data[i] >= 0x80) /* The parser refuses such a target. */
            request->target.size = units_min(request->target.size, i);
    access_log_write(&log, format, &entry);

    struct bytes text = buffer_bytes(&log.lines);
    assert(fuzz_is_one_line((struct bytes){text.data, text.size - 1}));
    struct trace trace = read_trace(text);
    assert(trace.count == 1 && !strcmp(trace.names[0], "a \"b\"/c"));
    assert(trace.requests[0].run_ns == MS(2));
    trace_fini(&trace);
    buffer_fini(&log.lines);
}

bool fuzz_one(struct bytes input)
{
    write_and_read(input, SPEC_LOG_TEXT);
    write_and_read(input, SPEC_LOG_JSON);
    return read_as_file(input);
}
