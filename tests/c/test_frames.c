#include "http/h1/frames.h"

#include "check.h"

enum { MESSAGE_BYTES_MAX = 70000 };

/* Adds a masked frame, as a client sends it. */
static void add_frame(struct buffer *out, unsigned opcode, bool is_final, struct bytes payload)
{
    size_t start = buffer_size(out);
    char mask[4];

    frame_add_header(out, opcode, is_final, payload.size);
    out->memory[out->start + start + 1] |= (char)0x80;
    for (size_t i = 0; i < sizeof mask; i++)
        mask[i] = (char)check_below(256);
    buffer_add(out, BYTES_OF(mask));
    for (size_t i = 0; i < payload.size; i++) {
        char masked = (char)(payload.data[i] ^ mask[i % 4]);
        buffer_add(out, BYTES_OF(masked));
    }
}

static void record_message(struct buffer *transcript, unsigned opcode, struct bytes payload)
{
    buffer_add_format(transcript, "<%u>", opcode);
    buffer_add_sized(transcript, payload);
}

/* Decodes `sent` in random pieces, recording each message and control frame. Returns the close code
 * of any fault, or 0. */
static unsigned decode_all(struct bytes sent, struct buffer *transcript)
{
    struct frame_decoder decoder = {.message_bytes_max = MESSAGE_BYTES_MAX};
    struct buffer input = {0}, message = {0};
    struct frame_event event = {0};
    size_t step_max = check_one_in(2) ? 3 : 3000;
    enum frame_result result = FRAME_NEEDS_MORE;

    while (result != FRAME_FAULT && (sent.size || result == FRAME_DECODED)) {
        if (result == FRAME_NEEDS_MORE) {
            assert_true(buffer_size(&input) < 6 + FRAME_CONTROL_BYTES_MAX);
            size_t size = units_min(1 + check_below(step_max), sent.size);
            buffer_add(&input, (struct bytes){sent.data, size});
            sent = bytes_after(sent, size);
        }
        result = frame_decode(&decoder, &input, &event);
        if (result == FRAME_DECODED && event.opcode >= FRAME_CLOSE) {
            record_message(transcript, event.opcode, event.data);
        } else if (result == FRAME_DECODED) {
            buffer_add(&message, event.data);
            assert_true(buffer_size(&message) <= MESSAGE_BYTES_MAX);
            if (event.is_last) {
                record_message(transcript, event.opcode, buffer_bytes(&message));
                buffer_clear(&message);
            }
        }
    }
    buffer_fini(&input);
    buffer_fini(&message);
    return result == FRAME_FAULT
               ? (unsigned)((uint8_t)event.data.data[0] << 8 | (uint8_t)event.data.data[1])
               : 0;
}

static unsigned fault_of(struct bytes sent)
{
    struct buffer transcript = {0};
    unsigned fault = decode_all(sent, &transcript);
    buffer_fini(&transcript);
    return fault;
}

static unsigned fault_of_frame(unsigned opcode, struct bytes payload)
{
    struct buffer sent = {0};
    add_frame(&sent, opcode, true, payload);
    unsigned fault = fault_of(buffer_bytes(&sent));
    buffer_fini(&sent);
    return fault;
}

/* Makes messages that are split anywhere, even inside a character, with pings in between. */
static void make_conversation(struct buffer *sent, struct buffer *transcript)
{
    static const char *const letters[] = {"a", "\xc3\xa9", "\xe2\x82\xac", "\xf0\x9f\x98\x80"};
    struct buffer message = {0};

    for (int count = 0; count < 4; count++) {
        unsigned opcode = check_one_in(2) ? FRAME_TEXT : FRAME_BINARY, first = opcode;
        size_t size = check_one_in(40) ? 65530 + check_below(10) : check_below(300);
        for (buffer_clear(&message); buffer_size(&message) < size;)
            buffer_add(&message, bytes_from(letters[check_below(COUNT_OF(letters))]));

        struct bytes rest = buffer_bytes(&message);
        for (bool is_final = false; !is_final; first = FRAME_CONTINUATION) {
            if (check_one_in(4)) {
                add_frame(sent, FRAME_PING, true, BYTES("\xff?"));
                record_message(transcript, FRAME_PING, BYTES("\xff?"));
            }
            is_final = check_one_in(2);
            struct bytes piece = {rest.data, is_final ? rest.size : check_below(rest.size + 1)};
            add_frame(sent, first, is_final, piece);
            rest = bytes_after(rest, piece.size);
        }
        record_message(transcript, opcode, buffer_bytes(&message));
    }
    buffer_fini(&message);
}

static void messages_arrive_whole_and_damage_reads_the_same_however_it_is_cut(void **state)
{
    (void)state;
    for (int round = 0; round < 1000; round++) {
        struct buffer sent = {0}, transcripts[4] = {0};

        make_conversation(&sent, &transcripts[0]);
        assert_int_equal(decode_all(buffer_bytes(&sent), &transcripts[1]), 0);
        ASSERT_BYTES(buffer_bytes(&transcripts[1]), buffer_bytes(&transcripts[0]));

        for (uint32_t left = 1 + check_below(4); left; left--)
            sent.memory[check_below(units_min(sent.end, 200))] = (char)check_below(256);
        assert_int_equal(decode_all(buffer_bytes(&sent), &transcripts[2]),
                         decode_all(buffer_bytes(&sent), &transcripts[3]));
        ASSERT_BYTES(buffer_bytes(&transcripts[2]), buffer_bytes(&transcripts[3]));
        buffer_fini(&sent);
        for (size_t i = 0; i < COUNT_OF(transcripts); i++)
            buffer_fini(&transcripts[i]);
    }
}

static void headers_have_the_shortest_length(void **state)
{
    struct buffer out = {0};

    (void)state;
    frame_add_header(&out, FRAME_TEXT, true, 125);
    frame_add_header(&out, FRAME_BINARY, false, 126);
    frame_add_header(&out, FRAME_CONTINUATION, true, 65536);
    ASSERT_BYTES(buffer_bytes(&out), BYTES("\x81\x7d\x02\x7e\0\x7e\x80\x7f\0\0\0\0\0\1\0\0"));
    buffer_fini(&out);
}

static void frames_that_break_the_protocol_are_faults(void **state)
{
    const struct bytes broken[] = {
        BYTES("\x81\x00"),                 /* Not masked. */
        BYTES("\xc1\x80"),                 /* Compressed. */
        BYTES("\x83\x80"),                 /* No such opcode. */
        BYTES("\x8b\x80"),                 /* No such control opcode. */
        BYTES("\x09\x80"),                 /* A ping in fragments. */
        BYTES("\x89\xfe"),                 /* A long ping. */
        BYTES("\x80\x80"),                 /* The end of no message. */
        BYTES("\x01\x80\0\0\0\0\x81\x80"), /* A message in a message. */
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(broken); i++)
        assert_int_equal(fault_of(broken[i]), 1002);
}

static void a_message_is_too_big_as_soon_as_a_header_says_so(void **state)
{
    (void)state;
    assert_int_equal(fault_of(BYTES("\x82\xff\0\0\0\0\0\x01\x11\x70\0\0\0\0")), 0);
    assert_int_equal(fault_of(BYTES("\x02\x81\0\0\0\0!\x80\xff\0\0\0\0\0\x01\x11\x70\0\0\0\0")),
                     1009);
    assert_int_equal(
        fault_of(BYTES("\x02\x81\0\0\0\0!\x80\xff\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0")), 1009);
}

static void text_is_utf_8_to_the_letter(void **state)
{
    const char *const good[] = {
        "\x7f",         "\xc2\x80",         "\xe0\xa0\x80",    "\xed\x9f\xbf",
        "\xef\xbf\xbf", "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"};
    const char *const bad[] = {"\x80",
                               "\xc1\xbf",
                               "\xc2",
                               "\xc2\xc0",
                               "\xe0\x9f\xbf",
                               "\xed\xa0\x80",
                               "\xe2\x82\x41",
                               "\xf0\x8f\xbf\xbf",
                               "\xf4\x90\x80\x80",
                               "\xf5\x80\x80\x80"};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_int_equal(fault_of_frame(FRAME_TEXT, bytes_from(good[i])), 0);
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(fault_of_frame(FRAME_TEXT, bytes_from(bad[i])), 1007);
        assert_int_equal(fault_of_frame(FRAME_BINARY, bytes_from(bad[i])), 0);
    }
}

static void a_close_has_a_code_that_may_be_sent(void **state)
{
    const unsigned good[] = {1000, 1003, 1007, 1014, 3000, 4999};
    const unsigned bad[] = {0, 999, 1004, 1005, 1006, 1015, 2999, 5000};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(good) + COUNT_OF(bad); i++) {
        unsigned code = i < COUNT_OF(good) ? good[i] : bad[i - COUNT_OF(good)];
        uint8_t payload[] = {(uint8_t)(code >> 8), (uint8_t)code};
        assert_int_equal(fault_of_frame(FRAME_CLOSE, BYTES_OF(payload)),
                         i < COUNT_OF(good) ? 0 : 1002);
    }
    assert_int_equal(fault_of_frame(FRAME_CLOSE, BYTES("")), 0);
    assert_int_equal(fault_of_frame(FRAME_CLOSE, BYTES("\x03")), 1002);
    assert_int_equal(fault_of_frame(FRAME_CLOSE, BYTES("\x03\xe8\xff")), 1007);
}

static void a_silent_client_is_pinged_twice_and_then_given_up_on(void **state)
{
    struct keepalive keepalive = {0};

    (void)state;
    assert_int_equal(keepalive_next(&keepalive, false, SECONDS(19)), KEEPALIVE_WAIT);
    assert_int_equal(keepalive_next(&keepalive, false, SECONDS(20)), KEEPALIVE_PING);
    assert_int_equal(keepalive_next(&keepalive, false, SECONDS(40)), KEEPALIVE_PING);
    assert_int_equal(keepalive_next(&keepalive, false, SECONDS(59)), KEEPALIVE_WAIT);
    assert_int_equal(keepalive_next(&keepalive, false, SECONDS(60)), KEEPALIVE_GIVE_UP);
}

static void a_client_that_we_are_not_reading_is_never_given_up_on(void **state)
{
    struct keepalive keepalive = {0};

    (void)state;
    for (uint64_t turn = 1; turn < 10; turn++)
        assert_int_equal(keepalive_next(&keepalive, true, turn * FRAME_PING_AFTER_NS),
                         KEEPALIVE_PING);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SEEDED_TEST(messages_arrive_whole_and_damage_reads_the_same_however_it_is_cut),
        cmocka_unit_test(headers_have_the_shortest_length),
        SEEDED_TEST(frames_that_break_the_protocol_are_faults),
        SEEDED_TEST(a_message_is_too_big_as_soon_as_a_header_says_so),
        SEEDED_TEST(text_is_utf_8_to_the_letter),
        SEEDED_TEST(a_close_has_a_code_that_may_be_sent),
        cmocka_unit_test(a_silent_client_is_pinged_twice_and_then_given_up_on),
        cmocka_unit_test(a_client_that_we_are_not_reading_is_never_given_up_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
