#include "wire/channel.h"

#include "base/units.h"
#include "check.h"

#include <unistd.h>

static size_t delivered_bytes;

static void on_frame(struct channel *channel, const struct wire_frame *frame)
{
    (void)channel;
    delivered_bytes += frame->payload.size;
}

static void on_closed(struct channel *channel)
{
    (void)channel;
}

static void one_large_frame_is_not_paid_for_afterwards(void **state)
{
    static const struct channel_events events = {.on_frame = on_frame, .on_closed = on_closed};
    static char payload[MIB(2)];
    struct wire_header header = {.size = sizeof payload, .type = WIRE_REPLY};
    struct bytes parts[] = {BYTES_OF(header), BYTES_OF(payload)};
    struct channel channel;

    (void)state;
    int fd = channel_open(&channel, uv_default_loop(), &events);
    while (wire_send(fd, parts, COUNT_OF(parts), false) == -EAGAIN)
        channel_drain(&channel);
    channel_drain(&channel);
    assert_int_equal(delivered_bytes, sizeof payload);
    assert_true(channel.input.capacity < MIB(1));

    close(fd);
    channel_close(&channel);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_large_frame_is_not_paid_for_afterwards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
