#include "core/consumer.h"

#include "base/alloc.h"
#include "core/replica.h"
#include "launch/device_env.h"

#include <stdlib.h>
#include <unistd.h>

/* ---- Places ---- */

static bool has_place(const struct member *member)
{
    return member->replica->deployment->places[member->place] == member;
}

/* The lowest that is free, or RING_PLACES. */
static unsigned find_place(struct deployment *deployment)
{
    unsigned place = 0;

    while (place < deployment->place_count && deployment->places[place])
        place++;
    if (place == deployment->place_count && place < RING_PLACES)
        deployment->places = (struct member **)alloc_resize(
            (void *)deployment->places, ++deployment->place_count * sizeof(struct member *));
    return place;
}

uint32_t member_running(const struct member *member)
{
    if (!has_place(member))
        return 0;
    uint32_t shown = member->sign->running;
    return shown ? shown : member->request_count > 0;
}

void members_open(struct replica *replica)
{
    if (replica->is_out_of_date)
        return;
    MEMBERS_EACH (member, replica)
        ring_open_place(&replica->deployment->dispatch.ring, member->place);
}

void members_reopen(struct replica *replica)
{
    MEMBERS_EACH (member, replica)
        if (has_place(member))
            member->sign->is_closed = replica->is_out_of_date;
}

void members_close(struct replica *replica)
{
    MEMBERS_EACH (member, replica)
        if (has_place(member))
            ring_close_place(&replica->deployment->dispatch.ring, member->place);
}

void members_give_up_places(struct replica *replica)
{
    members_close(replica);
    MEMBERS_EACH (member, replica) {
        if (has_place(member))
            replica->deployment->places[member->place] = NULL;
        member->channel = NULL;
    }
}

bool member_note_rested(struct member *member)
{
    member->has_rested = true;
    MEMBERS_EACH (other, member->replica)
        if (!other->has_rested)
            return false;
    MEMBERS_EACH (other, member->replica)
        other->has_rested = false; /* For the next time. */
    return true;
}

/* ---- Lifetime ---- */

static uint32_t choose_size(const struct deployment *deployment)
{
    const struct grouping *grouping = &deployment->spec->grouping;
    uint32_t full_count = 0;

    LIST_EACH (other, &deployment->replicas, struct replica, link)
        full_count += other->state != PLAN_STOPPING && other->member_count == grouping->size;
    return grouping_next_size(grouping, full_count);
}

bool members_add(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;

    for (uint32_t size = choose_size(deployment); replica->member_count < size;) {
        unsigned place = find_place(deployment);
        if (place == RING_PLACES)
            return false;

        struct member *member = alloc_resize(NULL, sizeof *member);
        *member = (struct member){.replica = replica,
                                  .number = replica->number + replica->member_count++,
                                  .place = place,
                                  .sign = ring_sign(&deployment->dispatch.ring, place),
                                  .open_handles = 1};
        uv_timer_init(deployment->deployments->loop, &member->timer);
        list_append(&replica->members, &member->link);
        deployment->places[place] = member;
        deployment->deployments->replicas_started = member->number;
    }
    members_open(replica); /* It clears the signs that others have left. */
    members_close(replica);
    return true;
}

static void on_handle_closed(struct member *member)
{
    if (--member->open_handles == 0)
        free(member);
}

static void on_timer_closed(uv_handle_t *timer)
{
    on_handle_closed((struct member *)timer);
}

void members_free(struct replica *replica)
{
    members_give_up_places(replica);
    MEMBERS_EACH (member, replica) {
        if (member->own_channel.events)
            channel_close(&member->own_channel);
        uv_close((uv_handle_t *)&member->timer, on_timer_closed);
    }
}

/* ---- Talking ---- */

static struct member *member_of(struct channel *channel)
{
    return CONTAINER_OF(channel, struct member, own_channel);
}

static void on_control(struct channel *channel, const char *op, json_t *message)
{
    if (member_of(channel)->channel)
        replica_hear_control(member_of(channel), op, message);
}

static void on_frame(struct channel *channel, const struct wire_frame *frame)
{
    if (member_of(channel)->channel)
        replica_hear_frame(member_of(channel), frame);
}

static void on_broken(struct channel *channel)
{
    if (member_of(channel)->channel)
        process_kill(member_of(channel)->replica->process);
}

static void on_closed(struct channel *channel)
{
    on_handle_closed(member_of(channel));
}

void member_send(struct member *member, enum wire_type type, uint64_t id, struct bytes payload)
{
    channel_send(member->channel, type, id, payload, BYTES(""), -1);
}

void members_wake(struct replica *replica)
{
    MEMBERS_EACH (member, replica)
        if (member->channel)
            member_send(member, WIRE_WAKE, 0, BYTES(""));
}

void members_tell(struct replica *replica, json_t *message)
{
    MEMBERS_EACH (member, replica)
        if (member->channel)
            channel_send_control(member->channel, json_incref(message), -1);
    json_decref(message);
}

void members_hear_out(struct replica *replica)
{
    MEMBERS_EACH (member, replica)
        if (member->channel == &member->own_channel)
            channel_drain(member->channel);
}

/* ---- Introducing ---- */

static json_t *describe_identity(const struct member *member)
{
    const struct deployment *deployment = member->replica->deployment;
    const struct spec_deployment *spec = deployment->spec;
    const char *prefix = deployment->app->route_prefix;
    uint64_t world_size =
        units_max(spec->scaling.min_replicas,
                  grouping_count_replicas(&spec->grouping, plan_present(deployment->planned)));

    return json_pack("{ss ss sI si sI ss ss? sI}", "app", deployment->app->name, "deployment",
                     spec->name, "number", (json_int_t)member->number, "rank", member->place,
                     "world_size", (json_int_t)world_size, "route_prefix", prefix ? prefix : "",
                     "live", spec->live, "version", (json_int_t)deployment->app->version);
}

static void order_to_serve(struct member *first)
{
    const struct replica *replica = first->replica;
    const struct deployment *deployment = replica->deployment;
    const struct spec_deployment *spec = deployment->spec;
    json_t *device_env =
        device_env_new(deployment->template->templates->gpus, replica->planned->gpu_mask);
    json_t *slots = json_array();

    for (unsigned lane = 0; lane < spec->lane_count; lane++)
        json_array_append_new(slots, json_integer(spec->lanes[lane].slots));
    json_t *order =
        json_pack("{ss so si so sf so so?}", "op", "serve", "replica", describe_identity(first),
                  "members", replica->member_count, "slots", slots, "health_check_period_s",
                  spec->health_period_s, "device_env", device_env, "threads",
                  deployment->threads ? json_integer(deployment->threads) : NULL);
    json_object_set_new(order, "max_requests",
                        json_integer((json_int_t)deployment->planned->needs.max_requests));
    json_object_set_new(order, "auto_batch", json_boolean(spec->auto_batches));
    json_object_set_new(order, "teach", json_boolean(branch_wants_teacher(&deployment->branch)));
    json_object_set_new(order, "wants_no_gpu", json_boolean(spec->template.gpus == 0));
    first->channel = &replica->process->channel;
    process_tell(replica->process, order, deployment->dispatch.ring.fd);
}

static void order_to_join(struct member *member)
{
    static const struct channel_events events = {on_control, on_frame, on_broken, on_closed};
    struct replica *replica = member->replica;

    int fd = channel_open(&member->own_channel, member->timer.loop, &events);
    if (fd < 0) {
        member->own_channel.events = NULL;
        alloc_replace(&replica->error, alloc_format("cannot make a socket: %s", strerror(-fd)));
        process_kill(replica->process);
        return;
    }
    member->channel = &member->own_channel;
    member->open_handles++;
    process_tell(replica->process,
                 json_pack("{ss so}", "op", "join", "replica", describe_identity(member)), fd);
    close(fd);
}

void members_introduce(struct replica *replica)
{
    MEMBERS_EACH (member, replica)
        (member == replica_first_member(replica) ? order_to_serve : order_to_join)(member);
}
