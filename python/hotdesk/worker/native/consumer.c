#include "puller.h"

#include "base/units.h"

#include <structmember.h>
#include <unistd.h>

/* A loop that is never quiet, as beside a task that spins on sleep(0), must still get work: after
 * many turns, or after a few slow ones. */
enum { BUSY_TURNS_MAX = 64, SLOW_TURNS_MAX = 4 };
#define SLOW_TURNS_NS MS(50)

#define GLANCE_NS MS(5)

enum { READ_BYTES = 256 << 10 };

/* Of all the consumers of this process, which is replaced as a whole. The GIL guards it. */
static unsigned long long claims;

static int discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* A failure while claiming would strand the request. Exiting lets the core deal with it. */
static void exit_on(int error)
{
    if (error) {
        PyErr_Print();
        _exit(EXIT_FAILURE);
    }
}

/* ---- Writing ---- */

void puller_write(const struct consumer *consumer, struct bytes *parts, size_t count)
{
    /* The core never stops reading, so waiting is brief, and rare enough to keep the GIL first. */
    int error = wire_send(consumer->wire_fd, parts, count, false);
    if (error == -EAGAIN) {
        PyThreadState *thread = PyEval_SaveThread();
        error = wire_send(consumer->wire_fd, parts, count, true);
        PyEval_RestoreThread(thread);
    }
    if (error)
        _exit(EXIT_FAILURE);
}

void puller_signal(const struct consumer *consumer, enum wire_type type, uint64_t id)
{
    struct wire_header header = {.type = (uint16_t)type, .id = id};
    puller_write(consumer, &BYTES_OF(header), 1);
}

/* ---- Claiming ---- */

static uint32_t lanes_with_room(const struct consumer *consumer)
{
    uint32_t lanes = 0;

    if (consumer->claims_max && claims >= consumer->claims_max)
        return 0;
    for (unsigned lane = 0; lane < consumer->ring.lane_count && !consumer->is_alone; lane++)
        lanes |= (uint32_t)(consumer->taken_slots[lane] < consumer->slots[lane] && !consumer->holds[lane])
                 << lane;
    return lanes;
}

static uint32_t lanes_in_use(const struct consumer *consumer)
{
    uint32_t lanes = 0;

    for (unsigned lane = 0; lane < consumer->ring.lane_count; lane++)
        lanes |= (uint32_t)(consumer->taken_slots[lane] > 0) << lane;
    return lanes;
}

static int ask_for_turn(struct consumer *consumer)
{
    if (consumer->awaits_turn || !(consumer->on_quiet || lanes_with_room(consumer)))
        return 0;
    consumer->awaits_turn = true;
    consumer->loop_was_busy = false;
    return discard(PyObject_CallFunctionObjArgs(consumer->call_soon, consumer->take_turn, NULL));
}

static int start(struct consumer *consumer, struct claim claim, struct bytes payload, int body_fd)
{
    struct scope_source source;
    if (scope_decode(payload, &source))
        return -1;

    struct exchange *exchange = exchange_new(consumer, claim, &source, body_fd);
    PyObject *scope = exchange ? scope_new(&source, consumer->scope, &exchange->request_id) : NULL;
    if (scope)
        exchange->headers = Py_NewRef(PyDict_GetItem(scope, names.headers));
    PyObject *id = scope ? PyLong_FromUnsignedLongLong(claim.id) : NULL;
    int error = !id || PyDict_SetItem(consumer->exchanges, id, (PyObject *)exchange) ||
                discard(PyObject_CallFunctionObjArgs(consumer->on_request, exchange, scope, NULL));
    Py_XDECREF(id);
    Py_XDECREF(scope);
    Py_XDECREF((PyObject *)exchange);
    return error ? -1 : ask_for_turn(consumer);
}

static int claim_or_sleep(struct consumer *consumer)
{
    struct ring_entry *entry = &consumer->entry;

    if (consumer->fetching.id)
        return 0;
    struct ring_capacity wish = {lanes_with_room(consumer), consumer->running, consumer->was_notified};
    if (wish.running)
        ring_publish_overlap(&consumer->ring, wish.lanes & lanes_in_use(consumer));
    struct ring_outcome outcome = ring_claim(&consumer->ring, wish, entry);
    consumer->was_notified = false;
    consumer->busy_turns = 0;
    if (outcome.must_notify_core)
        puller_signal(consumer, WIRE_RING_CHANGED, 0);
    if (!outcome.claimed)
        return 0;

    struct claim claim = {entry->id, module_now_ns(), outcome.lane};
    claims++;
    consumer->taken_slots[claim.lane]++;
    consumer->is_alone = entry->flags & RING_ALONE;
    ring_publish_running(&consumer->ring, ++consumer->running);
    if (!(entry->flags & RING_FETCH))
        return start(consumer, claim, (struct bytes){entry->payload, entry->size}, -1);
    consumer->fetching = claim;
    puller_signal(consumer, WIRE_FETCH, claim.id);
    return 0;
}

static int pull(struct consumer *consumer)
{
    return consumer->running ? ask_for_turn(consumer) : claim_or_sleep(consumer);
}

static bool has_waited_long(struct consumer *consumer)
{
    if (++consumer->busy_turns == 2) /* Most waits end before a second turn, and read no clock. */
        consumer->busy_since_ns = module_now_ns();
    return consumer->busy_turns > BUSY_TURNS_MAX ||
           (consumer->busy_turns > SLOW_TURNS_MAX &&
            module_now_ns() - consumer->busy_since_ns > SLOW_TURNS_NS);
}

/* What they start goes before the next claim, which therefore waits for another turn. */
static int tell_of_quiet(struct consumer *consumer)
{
    PyObject *callbacks = consumer->on_quiet;

    if (consumer->fetching.id) /* Its arrival asks for a turn. */
        return 0;
    consumer->on_quiet = NULL;
    consumer->busy_turns = 0;
    int error = ask_for_turn(consumer);
    for (Py_ssize_t i = 0; !error && i < PyList_Size(callbacks); i++)
        error = discard(PyObject_CallNoArgs(PyList_GetItem(callbacks, i)));
    Py_DECREF(callbacks);
    return error;
}

static int take_turn(struct consumer *consumer)
{
    consumer->awaits_turn = false;
    if (!consumer->running && !consumer->on_quiet) /* The last to end has claimed or slept already. */
        return 0;
    if (consumer->loop_was_busy && !has_waited_long(consumer))
        return ask_for_turn(consumer);
    return consumer->on_quiet ? tell_of_quiet(consumer) : claim_or_sleep(consumer);
}

static int free_slot(struct consumer *consumer, unsigned lane)
{
    consumer->taken_slots[lane]--;
    consumer->is_alone = false;
    ring_publish_running(&consumer->ring, --consumer->running);
    return pull(consumer);
}

static bool owes_end(const struct exchange *exchange)
{
    return exchange->is_gone || exchange->has_failed;
}

void puller_release(struct consumer *consumer, const struct exchange *exchange)
{
    PyObject *id = PyLong_FromUnsignedLongLong(exchange->claim.id);
    int error = !id || PyDict_DelItem(consumer->exchanges, id);
    Py_XDECREF(id);
    if (owes_end(exchange))
        puller_signal(consumer, WIRE_ENDED, exchange->claim.id);
    exit_on(error || free_slot(consumer, exchange->claim.lane));
}

void puller_allow_company(struct consumer *consumer)
{
    if (consumer->is_alone) {
        consumer->is_alone = false;
        exit_on(pull(consumer));
    }
}

/* ---- Reading ---- */

static int on_fetched(struct consumer *consumer, const struct wire_frame *frame)
{
    struct claim claim = consumer->fetching;
    int body_fd = consumer->passed_fd;

    consumer->fetching.id = 0;
    consumer->passed_fd = -1;
    if (frame->header.type == WIRE_REQUEST)
        return start(consumer, claim, frame->payload, body_fd);
    puller_signal(consumer, WIRE_ENDED, claim.id); /* It was cancelled first. */
    return free_slot(consumer, claim.lane) || (consumer->on_quiet && ask_for_turn(consumer)) ? -1 : 0;
}

static int on_news_of_request(struct consumer *consumer, const struct wire_frame *frame)
{
    PyObject *id = PyLong_FromUnsignedLongLong(frame->header.id);
    struct exchange *exchange = id ? (void *)PyDict_GetItem(consumer->exchanges, id) : NULL;
    struct bytes payload = frame->payload;
    uint64_t credit_bytes;

    Py_XDECREF(id);
    if (!exchange || exchange->reply == REPLY_ENDED) {
        if (frame->header.type == WIRE_CANCEL && !(exchange && owes_end(exchange)))
            puller_signal(consumer, WIRE_ENDED, frame->header.id);
        return id ? 0 : -1;
    }
    if (frame->header.type == WIRE_MESSAGE) {
        PyObject *hear = exchange->on_message;
        return hear ? discard(PyObject_CallFunction(hear, "N", module_bytes(payload))) : 0;
    }
    if (frame->header.type == WIRE_CREDIT) {
        if (bytes_take(&payload, &credit_bytes, sizeof credit_bytes))
            exchange->uncredited_bytes -= credit_bytes;
        return exchange_notify(exchange);
    }
    exchange->is_gone = true;
    if (exchange_notify(exchange))
        return -1;
    PyObject *is_disconnect = payload.size ? Py_True : Py_False;
    return discard(PyObject_CallFunctionObjArgs(consumer->on_gone, exchange, is_disconnect, NULL));
}

static int on_frame(struct consumer *consumer, const struct wire_frame *frame)
{
    if (frame->header.type == WIRE_NOTIFY) {
        consumer->was_notified = true;
        return pull(consumer);
    }
    if (frame->header.type == WIRE_CONTROL)
        return discard(
            PyObject_CallFunction(consumer->on_control, "N", module_bytes(frame->payload)));
    if (frame->header.id == consumer->fetching.id)
        return on_fetched(consumer, frame);
    return on_news_of_request(consumer, frame);
}

static int read_from_core(struct consumer *consumer)
{
    struct wire_frame frame;

    ssize_t got = wire_read(consumer->wire_fd, &consumer->input, READ_BYTES, &consumer->passed_fd);
    if (got <= 0 && got != -EAGAIN)
        _exit(EXIT_FAILURE);
    while (wire_next(&consumer->input, &frame) > 0)
        if (on_frame(consumer, &frame))
            return -1;
    return 0;
}

void puller_glance(struct consumer *consumer)
{
    uint64_t now_ns = module_now_ns();
    if (now_ns - consumer->glanced_ns < GLANCE_NS)
        return;
    consumer->glanced_ns = now_ns;
    exit_on(read_from_core(consumer));
}

/* ---- Methods ---- */

static PyObject *survive(int error)
{
    exit_on(error);
    Py_RETURN_NONE;
}

static PyObject *method_pull(struct consumer *consumer, PyObject *unused)
{
    (void)unused;
    return survive(pull(consumer));
}

static PyObject *method_read(struct consumer *consumer, PyObject *unused)
{
    (void)unused;
    return survive(read_from_core(consumer));
}

static PyObject *method_take_turn(struct consumer *consumer, PyObject *unused)
{
    (void)unused;
    return survive(take_turn(consumer));
}

static PyObject *method_call_soon(struct consumer *consumer, PyObject *arguments, PyObject *keywords)
{
    consumer->loop_was_busy = true;
    return PyObject_Call(consumer->call_soon, arguments, keywords);
}

static PyObject *method_when_quiet(struct consumer *consumer, PyObject *callback)
{
    if (!consumer->on_quiet)
        consumer->on_quiet = PyList_New(0);
    return survive(!consumer->on_quiet || PyList_Append(consumer->on_quiet, callback) ||
                   ask_for_turn(consumer));
}

static unsigned lane_of(PyObject *exchange)
{
    return Py_IS_TYPE(exchange, exchange_type) ? ((struct exchange *)exchange)->claim.lane : 0;
}

static PyObject *method_count_like(struct consumer *consumer, PyObject *exchange)
{
    return PyLong_FromUnsignedLong(ring_count_claimable(&consumer->ring, lane_of(exchange)));
}

static PyObject *method_claim_like(struct consumer *consumer, PyObject *exchange)
{
    unsigned long long claims_before = claims;
    unsigned lane = lane_of(exchange);

    if (lanes_with_room(consumer) >> lane & 1 && ring_count_claimable(&consumer->ring, lane)) {
        consumer->was_notified = true; /* It leaves nothing to others. */
        exit_on(claim_or_sleep(consumer));
    }
    return PyBool_FromLong(claims != claims_before);
}

static PyObject *method_has_siblings(struct consumer *consumer, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(ring_has_other_consumers(&consumer->ring));
}

static PyObject *method_hold_like(struct consumer *consumer, PyObject *exchange)
{
    consumer->holds[lane_of(exchange)]++;
    ring_publish_lanes(&consumer->ring, lanes_with_room(consumer));
    Py_RETURN_NONE;
}

static PyObject *method_release_like(struct consumer *consumer, PyObject *exchange)
{
    consumer->holds[lane_of(exchange)]--;
    return survive(pull(consumer));
}

static int read_slots(struct consumer *consumer, PyObject *slots, int ring_fd, unsigned place)
{
    Py_ssize_t lane_count = PyList_Size(slots);

    if (lane_count > QUEUE_LANES_MAX || place >= RING_CONSUMERS_MAX) {
        PyErr_SetString(PyExc_ValueError, "too many lanes or replicas");
        return -1;
    }
    for (Py_ssize_t lane = 0; lane < lane_count; lane++)
        consumer->slots[lane] = (uint32_t)PyLong_AsLong(PyList_GetItem(slots, lane));
    if (!PyErr_Occurred() &&
        ring_consumer_init(&consumer->ring, ring_fd, place, (unsigned)lane_count))
        PyErr_SetFromErrno(PyExc_OSError);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *puller_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *parameters[] = {"loop",  "wire_fd",    "ring_fd", "place",      "slots",
                                 "scope", "on_request", "on_gone", "on_control", NULL};
    struct consumer *consumer = module_new(type);
    PyObject *slots;
    unsigned place;
    int ring_fd;

    if (!consumer || !PyArg_ParseTupleAndKeywords(
                       arguments, keywords, "OiiIO!O!OOO", parameters, &consumer->loop,
                       &consumer->wire_fd, &ring_fd, &place, &PyList_Type, &slots, &PyDict_Type,
                       &consumer->scope, &consumer->on_request, &consumer->on_gone, &consumer->on_control))
        return NULL;
    Py_INCREF(consumer->loop);
    Py_INCREF(consumer->scope);
    Py_INCREF(consumer->on_request);
    Py_INCREF(consumer->on_gone);
    Py_INCREF(consumer->on_control);
    consumer->passed_fd = -1;

    if (read_slots(consumer, slots, ring_fd, place))
        return NULL;
    consumer->exchanges = PyDict_New();
    consumer->call_soon = PyObject_GetAttrString(consumer->loop, "call_soon");
    if (consumer->exchanges && consumer->call_soon)
        consumer->take_turn = PyObject_GetAttrString((PyObject *)consumer, "_take_turn");
    return consumer->take_turn ? (PyObject *)consumer : NULL;
}

static PyMethodDef methods[] = {
    {"pull", (PyCFunction)method_pull, METH_NOARGS, NULL},
    {"read", (PyCFunction)method_read, METH_NOARGS, NULL},
    {"call_soon", (PyCFunction)(void (*)(void))method_call_soon, METH_VARARGS | METH_KEYWORDS,
     NULL},
    {"when_quiet", (PyCFunction)method_when_quiet, METH_O, NULL},
    {"count_waiting_in_lane_of", (PyCFunction)method_count_like, METH_O, NULL},
    {"claim_from_lane_of", (PyCFunction)method_claim_like, METH_O, NULL},
    {"has_siblings", (PyCFunction)method_has_siblings, METH_NOARGS, NULL},
    {"pause_lane_of", (PyCFunction)method_hold_like, METH_O, NULL},
    {"resume_lane_of", (PyCFunction)method_release_like, METH_O, NULL},
    {"_take_turn", (PyCFunction)method_take_turn, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"running", T_UINT, offsetof(struct consumer, running), READONLY, NULL},
    {"claims_max", T_ULONGLONG, offsetof(struct consumer, claims_max), 0, NULL},
    {0},
};

PyType_Spec puller_spec = {
    .name = "hotdesk.worker._native.Consumer",
    .basicsize = sizeof(struct consumer),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, puller_new}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}},
};
