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

/* Of all the pullers of this process, which is replaced as a whole. The GIL guards it. */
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

void puller_write(const struct puller *puller, struct bytes *parts, size_t count)
{
    /* The core never stops reading, so waiting is brief, and rare enough to keep the GIL first. */
    int error = wire_send(puller->wire_fd, parts, count, false);
    if (error == -EAGAIN) {
        PyThreadState *thread = PyEval_SaveThread();
        error = wire_send(puller->wire_fd, parts, count, true);
        PyEval_RestoreThread(thread);
    }
    if (error)
        _exit(EXIT_FAILURE);
}

void puller_signal(const struct puller *puller, enum wire_type type, uint64_t id)
{
    struct wire_header header = {.type = (uint16_t)type, .id = id};
    puller_write(puller, &BYTES_OF(header), 1);
}

/* ---- Claiming ---- */

static uint32_t lanes_with_room(const struct puller *puller)
{
    uint32_t lanes = 0;

    if (puller->claims_max && claims >= puller->claims_max)
        return 0;
    for (unsigned lane = 0; lane < puller->ring.lane_count && !puller->is_alone; lane++)
        lanes |= (uint32_t)(puller->taken_slots[lane] < puller->slots[lane] && !puller->holds[lane])
                 << lane;
    return lanes;
}

static uint32_t lanes_in_use(const struct puller *puller)
{
    uint32_t lanes = 0;

    for (unsigned lane = 0; lane < puller->ring.lane_count; lane++)
        lanes |= (uint32_t)(puller->taken_slots[lane] > 0) << lane;
    return lanes;
}

static int ask_for_turn(struct puller *puller)
{
    if (puller->awaits_turn || !(puller->on_quiet || lanes_with_room(puller)))
        return 0;
    puller->awaits_turn = true;
    puller->loop_was_busy = false;
    return discard(PyObject_CallFunctionObjArgs(puller->call_soon, puller->take_turn, NULL));
}

static int start(struct puller *puller, struct claim claim, struct bytes payload, int body_fd)
{
    struct scope_source source;
    if (scope_decode(payload, &source))
        return -1;

    struct exchange *exchange = exchange_new(puller, claim, &source, body_fd);
    PyObject *scope = exchange ? scope_new(&source, puller->scope, &exchange->request_id) : NULL;
    if (scope)
        exchange->headers = Py_NewRef(PyDict_GetItem(scope, names.headers));
    PyObject *id = scope ? PyLong_FromUnsignedLongLong(claim.id) : NULL;
    int error = !id || PyDict_SetItem(puller->exchanges, id, (PyObject *)exchange) ||
                discard(PyObject_CallFunctionObjArgs(puller->on_request, exchange, scope, NULL));
    Py_XDECREF(id);
    Py_XDECREF(scope);
    Py_XDECREF((PyObject *)exchange);
    return error ? -1 : ask_for_turn(puller);
}

static int claim_or_sleep(struct puller *puller)
{
    struct ring_entry *entry = &puller->entry;

    if (puller->fetching.id)
        return 0;
    struct ring_capacity wish = {lanes_with_room(puller), puller->running, puller->was_notified};
    if (wish.running)
        ring_publish_overlap(&puller->ring, wish.lanes & lanes_in_use(puller));
    struct ring_outcome outcome = ring_claim(&puller->ring, wish, entry);
    puller->was_notified = false;
    puller->busy_turns = 0;
    if (outcome.must_notify_core)
        puller_signal(puller, WIRE_RING_CHANGED, 0);
    if (!outcome.claimed)
        return 0;

    struct claim claim = {entry->id, module_now_ns(), outcome.lane};
    claims++;
    puller->taken_slots[claim.lane]++;
    puller->is_alone = entry->flags & RING_ALONE;
    ring_publish_running(&puller->ring, ++puller->running);
    if (!(entry->flags & RING_FETCH))
        return start(puller, claim, (struct bytes){entry->payload, entry->size}, -1);
    puller->fetching = claim;
    puller_signal(puller, WIRE_FETCH, claim.id);
    return 0;
}

static int pull(struct puller *puller)
{
    return puller->running ? ask_for_turn(puller) : claim_or_sleep(puller);
}

static bool has_waited_long(struct puller *puller)
{
    if (++puller->busy_turns == 2) /* Most waits end before a second turn, and read no clock. */
        puller->busy_since_ns = module_now_ns();
    return puller->busy_turns > BUSY_TURNS_MAX ||
           (puller->busy_turns > SLOW_TURNS_MAX &&
            module_now_ns() - puller->busy_since_ns > SLOW_TURNS_NS);
}

/* What they start goes before the next claim, which therefore waits for another turn. */
static int tell_of_quiet(struct puller *puller)
{
    PyObject *callbacks = puller->on_quiet;

    if (puller->fetching.id) /* Its arrival asks for a turn. */
        return 0;
    puller->on_quiet = NULL;
    puller->busy_turns = 0;
    int error = ask_for_turn(puller);
    for (Py_ssize_t i = 0; !error && i < PyList_Size(callbacks); i++)
        error = discard(PyObject_CallNoArgs(PyList_GetItem(callbacks, i)));
    Py_DECREF(callbacks);
    return error;
}

static int take_turn(struct puller *puller)
{
    puller->awaits_turn = false;
    if (!puller->running && !puller->on_quiet) /* The last to end has claimed or slept already. */
        return 0;
    if (puller->loop_was_busy && !has_waited_long(puller))
        return ask_for_turn(puller);
    return puller->on_quiet ? tell_of_quiet(puller) : claim_or_sleep(puller);
}

static int free_slot(struct puller *puller, unsigned lane)
{
    puller->taken_slots[lane]--;
    puller->is_alone = false;
    ring_publish_running(&puller->ring, --puller->running);
    return pull(puller);
}

static bool owes_end(const struct exchange *exchange)
{
    return exchange->is_gone || exchange->has_failed;
}

void puller_release(struct puller *puller, const struct exchange *exchange)
{
    PyObject *id = PyLong_FromUnsignedLongLong(exchange->claim.id);
    int error = !id || PyDict_DelItem(puller->exchanges, id);
    Py_XDECREF(id);
    if (owes_end(exchange))
        puller_signal(puller, WIRE_ENDED, exchange->claim.id);
    exit_on(error || free_slot(puller, exchange->claim.lane));
}

void puller_allow_company(struct puller *puller)
{
    if (puller->is_alone) {
        puller->is_alone = false;
        exit_on(pull(puller));
    }
}

/* ---- Reading ---- */

static int on_fetched(struct puller *puller, const struct wire_frame *frame)
{
    struct claim claim = puller->fetching;
    int body_fd = puller->passed_fd;

    puller->fetching.id = 0;
    puller->passed_fd = -1;
    if (frame->header.type == WIRE_REQUEST)
        return start(puller, claim, frame->payload, body_fd);
    puller_signal(puller, WIRE_ENDED, claim.id); /* It was cancelled first. */
    return free_slot(puller, claim.lane) || (puller->on_quiet && ask_for_turn(puller)) ? -1 : 0;
}

static int on_news_of_request(struct puller *puller, const struct wire_frame *frame)
{
    PyObject *id = PyLong_FromUnsignedLongLong(frame->header.id);
    struct exchange *exchange = id ? (void *)PyDict_GetItem(puller->exchanges, id) : NULL;
    struct bytes payload = frame->payload;
    uint64_t credit_bytes;

    Py_XDECREF(id);
    if (!exchange || exchange->reply == REPLY_ENDED) {
        if (frame->header.type == WIRE_CANCEL && !(exchange && owes_end(exchange)))
            puller_signal(puller, WIRE_ENDED, frame->header.id);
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
    return discard(PyObject_CallFunctionObjArgs(puller->on_gone, exchange, is_disconnect, NULL));
}

static int on_frame(struct puller *puller, const struct wire_frame *frame)
{
    if (frame->header.type == WIRE_NOTIFY) {
        puller->was_notified = true;
        return pull(puller);
    }
    if (frame->header.type == WIRE_CONTROL)
        return discard(
            PyObject_CallFunction(puller->on_control, "N", module_bytes(frame->payload)));
    if (frame->header.id == puller->fetching.id)
        return on_fetched(puller, frame);
    return on_news_of_request(puller, frame);
}

static int read_from_core(struct puller *puller)
{
    struct wire_frame frame;

    ssize_t got = wire_read(puller->wire_fd, &puller->input, READ_BYTES, &puller->passed_fd);
    if (got <= 0 && got != -EAGAIN)
        _exit(EXIT_FAILURE);
    while (wire_next(&puller->input, &frame) > 0)
        if (on_frame(puller, &frame))
            return -1;
    return 0;
}

void puller_glance(struct puller *puller)
{
    uint64_t now_ns = module_now_ns();
    if (now_ns - puller->glanced_ns < GLANCE_NS)
        return;
    puller->glanced_ns = now_ns;
    exit_on(read_from_core(puller));
}

/* ---- Methods ---- */

static PyObject *survive(int error)
{
    exit_on(error);
    Py_RETURN_NONE;
}

static PyObject *method_pull(struct puller *puller, PyObject *unused)
{
    (void)unused;
    return survive(pull(puller));
}

static PyObject *method_read(struct puller *puller, PyObject *unused)
{
    (void)unused;
    return survive(read_from_core(puller));
}

static PyObject *method_take_turn(struct puller *puller, PyObject *unused)
{
    (void)unused;
    return survive(take_turn(puller));
}

static PyObject *method_call_soon(struct puller *puller, PyObject *arguments, PyObject *keywords)
{
    puller->loop_was_busy = true;
    return PyObject_Call(puller->call_soon, arguments, keywords);
}

static PyObject *method_when_quiet(struct puller *puller, PyObject *callback)
{
    if (!puller->on_quiet)
        puller->on_quiet = PyList_New(0);
    return survive(!puller->on_quiet || PyList_Append(puller->on_quiet, callback) ||
                   ask_for_turn(puller));
}

static unsigned lane_of(PyObject *exchange)
{
    return Py_IS_TYPE(exchange, exchange_type) ? ((struct exchange *)exchange)->claim.lane : 0;
}

static PyObject *method_count_like(struct puller *puller, PyObject *exchange)
{
    return PyLong_FromUnsignedLong(ring_count_claimable(&puller->ring, lane_of(exchange)));
}

static PyObject *method_claim_like(struct puller *puller, PyObject *exchange)
{
    unsigned long long claims_before = claims;
    unsigned lane = lane_of(exchange);

    if (lanes_with_room(puller) >> lane & 1 && ring_count_claimable(&puller->ring, lane)) {
        puller->was_notified = true; /* It leaves nothing to others. */
        exit_on(claim_or_sleep(puller));
    }
    return PyBool_FromLong(claims != claims_before);
}

static PyObject *method_has_siblings(struct puller *puller, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(ring_has_other_consumers(&puller->ring));
}

static PyObject *method_hold_like(struct puller *puller, PyObject *exchange)
{
    puller->holds[lane_of(exchange)]++;
    ring_publish_lanes(&puller->ring, lanes_with_room(puller));
    Py_RETURN_NONE;
}

static PyObject *method_release_like(struct puller *puller, PyObject *exchange)
{
    puller->holds[lane_of(exchange)]--;
    return survive(pull(puller));
}

static int read_slots(struct puller *puller, PyObject *slots, int ring_fd, unsigned place)
{
    Py_ssize_t lane_count = PyList_Size(slots);

    if (lane_count > QUEUE_LANES_MAX || place >= RING_CONSUMERS_MAX) {
        PyErr_SetString(PyExc_ValueError, "too many lanes or replicas");
        return -1;
    }
    for (Py_ssize_t lane = 0; lane < lane_count; lane++)
        puller->slots[lane] = (uint32_t)PyLong_AsLong(PyList_GetItem(slots, lane));
    if (!PyErr_Occurred() &&
        ring_consumer_init(&puller->ring, ring_fd, place, (unsigned)lane_count))
        PyErr_SetFromErrno(PyExc_OSError);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *puller_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *parameters[] = {"loop",  "wire_fd",    "ring_fd", "place",      "slots",
                                 "scope", "on_request", "on_gone", "on_control", NULL};
    struct puller *puller = module_new(type);
    PyObject *slots;
    unsigned place;
    int ring_fd;

    if (!puller || !PyArg_ParseTupleAndKeywords(
                       arguments, keywords, "OiiIO!O!OOO", parameters, &puller->loop,
                       &puller->wire_fd, &ring_fd, &place, &PyList_Type, &slots, &PyDict_Type,
                       &puller->scope, &puller->on_request, &puller->on_gone, &puller->on_control))
        return NULL;
    Py_INCREF(puller->loop);
    Py_INCREF(puller->scope);
    Py_INCREF(puller->on_request);
    Py_INCREF(puller->on_gone);
    Py_INCREF(puller->on_control);
    puller->passed_fd = -1;

    if (read_slots(puller, slots, ring_fd, place))
        return NULL;
    puller->exchanges = PyDict_New();
    puller->call_soon = PyObject_GetAttrString(puller->loop, "call_soon");
    if (puller->exchanges && puller->call_soon)
        puller->take_turn = PyObject_GetAttrString((PyObject *)puller, "_take_turn");
    return puller->take_turn ? (PyObject *)puller : NULL;
}

static PyMethodDef methods[] = {
    {"pull", (PyCFunction)method_pull, METH_NOARGS, NULL},
    {"read", (PyCFunction)method_read, METH_NOARGS, NULL},
    {"call_soon", (PyCFunction)(void (*)(void))method_call_soon, METH_VARARGS | METH_KEYWORDS,
     NULL},
    {"when_quiet", (PyCFunction)method_when_quiet, METH_O, NULL},
    {"count_like", (PyCFunction)method_count_like, METH_O, NULL},
    {"claim_like", (PyCFunction)method_claim_like, METH_O, NULL},
    {"has_siblings", (PyCFunction)method_has_siblings, METH_NOARGS, NULL},
    {"hold_like", (PyCFunction)method_hold_like, METH_O, NULL},
    {"release_like", (PyCFunction)method_release_like, METH_O, NULL},
    {"_take_turn", (PyCFunction)method_take_turn, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"running", T_UINT, offsetof(struct puller, running), READONLY, NULL},
    {"claims_max", T_ULONGLONG, offsetof(struct puller, claims_max), 0, NULL},
    {0},
};

PyType_Spec puller_spec = {
    .name = "hotdesk.worker._native.Puller",
    .basicsize = sizeof(struct puller),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, puller_new}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}},
};
