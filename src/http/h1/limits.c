#include "http/h1/limits.h"

#include <linux/magic.h>
#include <sys/vfs.h>

/* For a port whose store is its own, and small. */
#define DEFAULT_ROOM_BYTES MIB(256)

enum { MEASURE_PERIOD_MS = 100 };

/* A account of the places may be this many times what is free, not counting a reserve, from which a
 * few are there for each deployment. */
enum { SHARE_TIMES_FREE = 7, RESERVE_PARTS = 32, SHARE_MIN = 4 };

static const char no_memory[] = "The server's memory for requests and replies is full. Try again "
                                "later. The limit grows with --memory.";
static const char no_files[] = "The server holds as many large bodies and replies as it has room "
                               "for. Try again later. The limit depends on --memory and TMPDIR.";
static const char no_places[] = "This deployment has as many requests under way as its share of "
                                "`ulimit -Hn` allows. Try again later.";

/* ---- Counting ---- */

void limits_measure(struct connection_group *group)
{
    uint64_t now_ms = uv_now(group->bodies.loop);
    struct statfs folder;

    if (group->measured_ms && now_ms - group->measured_ms < MEASURE_PERIOD_MS)
        return;
    group->measured_ms = now_ms;

    /* With no folder that says its size, a reply may have to stay in memory. */
    bool has_size = !statfs(body_folder(), &folder) && folder.f_blocks;
    struct store_room room = {
        .memory_bytes = group->count_room ? group->count_room(group) : DEFAULT_ROOM_BYTES,
        .free_disk_bytes = has_size ? folder.f_bavail * (uint64_t)folder.f_bsize : UINT64_MAX,
        .files_are_memory = !has_size || folder.f_type == TMPFS_MAGIC,
    };
    store_set_room(group->bodies.store, room);
}

static void hold(struct connection *connection, struct store_usage now)
{
    struct connection_group *group = connection->group;

    store_change(group->bodies.store, connection->account, connection->held, now);
    if (connection->account)
        group->charged_count += now.descriptors - connection->held.descriptors;
    connection->held = now;
}

void limits_count(struct connection *connection)
{
    const struct body *body = &connection->parser.request.body;
    bool has_file = body_fd(body) >= 0;
    uint64_t body_bytes = has_file ? body->size : 0;
    struct store_usage now = {
        .descriptors = 1U + has_file + connection->spool.is_open,
        .memory_bytes = sizeof *connection + parser_memory_bytes(&connection->parser) +
                        connection->input.capacity,
        .file_bytes = body_bytes + connection->spool.end,
        .promised_bytes = units_less(connection->promised_bytes, body_bytes),
        .paused_bytes = connection->paused_bytes,
    };

    if (connection->is_unspooled) {
        now.unspooled_bytes =
            connection->output.end + connection->writing.end + connection->coming_bytes;
    } else {
        now.memory_bytes += connection->output.capacity + connection->writing.capacity;
        now.promised_bytes += connection->spool.is_open ? connection->coming_bytes : 0;
    }
    hold(connection, now);
}

static void move_to(struct connection *connection, struct account *account)
{
    struct store_usage held = connection->held;
    struct account *before = connection->account;

    hold(connection, (struct store_usage){0});
    connection->account = account;
    hold(connection, held);
    if (before)
        account_note_left(before);
}

void limits_discharge(struct connection *connection)
{
    if (connection->account)
        move_to(connection, NULL);
}

/* ---- Places ---- */

static size_t count_taken(const struct connection_group *group)
{
    return group->bodies.descriptors - group->surplus_count;
}

static bool is_full(const struct connection_group *group)
{
    return count_taken(group) >= group->count_max ||
           !store_takes_memory(group->bodies.store, NULL, 0);
}

bool limits_is_crowded(const struct connection_group *group)
{
    return count_taken(group) >= group->count_max - group->count_max / 16 ||
           !store_takes_memory(group->bodies.store, NULL, UINT64_MAX);
}

static void join_surplus(struct connection *connection)
{
    connection->group->surplus_count += list_empty(&connection->surplus);
    list_append_once(&connection->group->surplus, &connection->surplus);
}

static void leave_surplus(struct connection *connection)
{
    connection->group->surplus_count -= !list_empty(&connection->surplus);
    list_remove(&connection->surplus);
}

/* Gives a connection of the surplus a place, if there is one. */
static void promote(struct connection *connection)
{
    connection->is_excess = is_full(connection->group);
    if (!connection->is_excess)
        leave_surplus(connection);
}

void limits_note_lingering(struct connection *connection)
{
    join_surplus(connection);
}

void limits_forget(struct connection *connection)
{
    limits_discharge(connection);
    hold(connection, (struct store_usage){0});
    leave_surplus(connection);
}

/* Linear in the number of excess connections that are being answered. */
static void close_oldest_surplus(struct connection_group *group)
{
    LIST_EACH (connection, &group->surplus, struct connection, surplus) {
        if (connection->state <= CONNECTION_READING)
            connection_read_now(connection); /* It may be a probe that has yet to be heard. */
        if (connection->state <= CONNECTION_READING && connection->is_excess)
            connection_refuse(connection, 503, group->when_full);
        if (connection->state == CONNECTION_FLUSHING)
            connection_flush(connection);
        if (connection->state >= CONNECTION_LINGERING) {
            connection_close(connection);
            return;
        }
    }
}

void limits_greet(struct connection *connection)
{
    struct connection_group *group = connection->group;

    join_surplus(connection); /* So that it is not counted. */
    promote(connection);
    if (group->bodies.descriptors > group->count_max + group->margin ||
        (connection->is_excess && group->surplus_count > group->margin))
        close_oldest_surplus(group);
}

/* A backlog and the clients that it turns away must not keep out those of other deployments. */
static bool margin_takes(const struct connection_group *group, const struct account *account)
{
    return group->charged_count > group->count_max / 2 &&
           group->charged_count < group->count_max + group->margin / 4 &&
           account->held.descriptors < group->margin / 4;
}

static const char *find_no_place(struct connection *connection, const struct account *account)
{
    const struct connection_group *group = connection->group;
    uint64_t free_count =
        units_less(group->count_max, group->charged_count + group->count_max / RESERVE_PARTS);

    if (account && account->held.descriptors >= SHARE_MIN + SHARE_TIMES_FREE * free_count)
        return no_places;
    if (connection->is_excess && !(account && margin_takes(group, account)))
        return store_takes_memory(group->bodies.store, NULL, 0) ? group->when_full : no_memory;
    return NULL;
}

/* ---- Requests ---- */

const char *limits_charge(struct connection *connection, struct account *account)
{
    const struct store *store = connection->group->bodies.store;

    if (connection->account) /* Its body was charged as it began. */
        return NULL;
    const char *refusal = find_no_place(connection, account);
    if (refusal)
        return refusal;
    if (!store_takes_memory(store, account, connection->held.memory_bytes))
        return no_memory;

    move_to(connection, account);
    if (connection->held.file_bytes && !store_takes_file(store, account, connection->held, 0)) {
        limits_discharge(connection);
        return no_files;
    }
    return NULL;
}

/* A body of known length is refused at once or promised its room, and not refused halfway. */
static const char *begin_file(struct connection *connection)
{
    struct connection_group *group = connection->group;
    const struct body *body = &connection->parser.request.body;
    struct account *account = group->find_account ? group->find_account(connection) : NULL;
    const char *refusal = find_no_place(connection, account);

    if (refusal)
        return refusal;
    if (!store_takes_memory(group->bodies.store, account, connection->held.memory_bytes))
        return no_memory;
    move_to(connection, account);
    if (!store_takes_file(group->bodies.store, account, connection->held,
                          units_less(body->declared_size, body->size)))
        return no_files;
    connection->promised_bytes = body->declared_size;
    return NULL;
}

const char *limits_check_upload(struct connection *connection)
{
    struct connection_group *group = connection->group;
    const struct store *store = group->bodies.store;
    const struct body *body = &connection->parser.request.body;
    bool had_file = connection->held.descriptors > 1;

    if (connection->is_excess)
        promote(connection);
    limits_count(connection);
    if (body_fd(body) < 0) {
        uint64_t size = connection->held.memory_bytes;
        return size <= STORE_SMALL_BYTES || store_takes_memory(store, NULL, size) ? NULL
                                                                                  : no_memory;
    }
    limits_measure(group);
    if (!had_file)
        return begin_file(connection);
    if (body->size <= connection->promised_bytes)
        return NULL;
    /* A body in chunks has no promise, and so counts as new work to its end. */
    bool fits = body->declared_size
                    ? store_extends_file(store, 0)
                    : store_takes_file(store, connection->account, connection->held, 0);
    return fits ? NULL : no_files;
}

/* ---- Replies ---- */

static bool takes_piece(struct connection *connection, uint64_t size, bool is_last,
                        bool is_repeatable)
{
    struct connection_group *group = connection->group;
    const struct store *store = group->bodies.store;
    bool has_begun = connection->has_started_reply && !connection->withheld_bytes;

    limits_measure(group);
    if (!has_begun && !is_last && !store_takes_pause(store, connection->account, size))
        return false;
    if (size <= BODY_MEMORY_BYTES_MAX && !store_is_crowded(store))
        return true;

    bool fits_file = has_begun
                         ? store_extends_file(store, size)
                         : store_takes_file(store, connection->account, connection->held, size);
    if (fits_file && !connection->is_unspooled && !spool_open(&connection->spool, &group->bodies))
        return true;
    if (!store_keeps_reply(store, connection->account, size, is_repeatable && !has_begun))
        return false;
    connection->is_unspooled = true;
    return true;
}

bool limits_expect_reply(struct connection *connection, uint64_t size, bool is_last,
                         bool is_repeatable)
{
    if (!takes_piece(connection, size, is_last, is_repeatable))
        return false;
    connection->coming_bytes = size;
    connection->paused_bytes = is_last ? 0 : size;
    limits_count(connection);
    return true;
}
