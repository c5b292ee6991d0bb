/* Claims a request only when the event loop can start it.
 *
 * A free slot is not enough, since an `async` handler may block for seconds. With nothing running,
 * the consumer claims at once. Otherwise it waits until the loop is quiet: nothing is ready to run,
 * so every request has really suspended. To learn this it replaces the loop's call_soon() and
 * schedules a turn for itself. The loop is quiet if nothing else was scheduled before that turn. */
#include "module.h"

#include "base/list.h"
#include "base/units.h"

#include <structmember.h>
#include <unistd.h>

/* Claim anyway after many busy event loop iterations, or a few slow ones. Otherwise a loop that is
 * never idle, as with a task that spins on sleep(0), would get no requests. */
enum { BUSY_TURNS_MAX = 64, SLOW_TURNS_MAX = 4 };
#define SLOW_TURNS_NS MS(50)

/* Exits on a Python error, which would strand a request. The core then fails or requeues it. */
static void exit_on(int error)
{
    if (error) {
        PyErr_Print();
        _exit(EXIT_FAILURE);
    }
}

static struct consumer *consumer_of(struct worker *worker)
{
    return CONTAINER_OF(worker, struct consumer, worker);
}

static struct request *request_of(struct worker_request *call)
{
    return CONTAINER_OF(call, struct request, call);
}

/* ---- When to claim ---- */

static void schedule_turn(struct consumer *consumer)
{
    if (consumer->awaits_turn || !(consumer->on_quiet || worker_open_lanes(&consumer->worker)))
        return;
    consumer->awaits_turn = true;
    consumer->loop_was_busy = false;
    exit_on(module_discard(
        PyObject_CallFunctionObjArgs(consumer->call_soon, consumer->take_turn, NULL)));
}

static bool claim(struct consumer *consumer, bool is_greedy)
{
    consumer->busy_turns = 0;
    return worker_claim(&consumer->worker, is_greedy);
}

static void on_claimable(struct worker *worker)
{
    struct consumer *consumer = consumer_of(worker);
    bool is_idle = !worker->running;

    if (is_idle)
        claim(consumer, false);
    if (!is_idle || consumer->on_quiet)
        schedule_turn(consumer);
}

static bool has_waited_long(struct consumer *consumer)
{
    if (++consumer->busy_turns == 2) /* Most waits end before a second turn, and read no clock. */
        consumer->busy_since_ns = worker_now_ns();
    return consumer->busy_turns > BUSY_TURNS_MAX ||
           (consumer->busy_turns > SLOW_TURNS_MAX &&
            worker_now_ns() - consumer->busy_since_ns > SLOW_TURNS_NS);
}

/* Runs the when_quiet() callbacks. The next claim waits a loop iteration, behind their work. */
static void run_quiet_callbacks(struct consumer *consumer)
{
    PyObject *callbacks = consumer->on_quiet;

    consumer->on_quiet = NULL;
    consumer->busy_turns = 0;
    schedule_turn(consumer);
    for (Py_ssize_t i = 0; i < PyList_Size(callbacks); i++)
        exit_on(module_discard(PyObject_CallNoArgs(PyList_GetItem(callbacks, i))));
    Py_DECREF(callbacks);
}

static PyObject *method_take_turn(struct consumer *consumer, PyObject *Py_UNUSED(unused))
{
    consumer->awaits_turn = false;
    if (!consumer->worker.running && !consumer->on_quiet)
        Py_RETURN_NONE; /* The last request to end has already tried to claim. */
    if (consumer->loop_was_busy && !has_waited_long(consumer))
        schedule_turn(consumer);
    else if (!consumer->on_quiet)
        claim(consumer, false);
    else if (!consumer->worker.is_fetching) /* The end of a fetch schedules another turn. */
        run_quiet_callbacks(consumer);
    Py_RETURN_NONE;
}

/* ---- The worker's callbacks ---- */

static void on_request(struct worker *worker, const struct worker_incoming *incoming)
{
    struct consumer *consumer = consumer_of(worker);
    struct request *request = (struct request *)PyType_GenericAlloc(request_type, 0);

    exit_on(!request);
    worker_accept(worker, &request->call);
    request->consumer = (struct consumer *)Py_NewRef((PyObject *)consumer);
    request->arrived_ns = incoming->fixed.arrived_ns;
    request->kind = incoming->fixed.kind;
    if (!request->call.unread_bytes) {
        request->body = module_bytes(incoming->body);
        exit_on(!request->body);
    }
    PyObject *scope = scope_new(incoming, consumer->scope, request);
    exit_on(!scope || module_discard(PyObject_CallFunctionObjArgs(consumer->on_request, request,
                                                                  scope, NULL)));
    Py_DECREF(scope);
    schedule_turn(consumer);
}

static void on_cancel(struct worker_request *call, bool is_disconnect)
{
    struct request *request = request_of(call);

    exit_on(asgi_notify(request) ||
            module_discard(PyObject_CallFunctionObjArgs(request->consumer->on_cancel, request,
                                                        is_disconnect ? Py_True : Py_False, NULL)));
}

static void on_credit(struct worker_request *call)
{
    exit_on(asgi_notify(request_of(call)));
}

static void call_with_bytes(PyObject *callback, struct bytes bytes)
{
    if (callback)
        exit_on(module_discard(PyObject_CallFunction(callback, "N", module_bytes(bytes))));
}

static void on_message(struct worker_request *call, struct bytes piece)
{
    call_with_bytes(request_of(call)->on_message, piece);
}

static void on_control(struct worker *worker, struct bytes json)
{
    call_with_bytes(consumer_of(worker)->on_control, json);
}

/* Releases the GIL while a write waits. */
static void on_blocking(struct worker *Py_UNUSED(worker), bool is_blocked)
{
    static _Thread_local PyThreadState *saved;

    if (is_blocked)
        saved = PyEval_SaveThread();
    else
        PyEval_RestoreThread(saved);
}

/* ---- Methods ---- */

static PyObject *method_start_claiming(struct consumer *consumer, PyObject *Py_UNUSED(unused))
{
    consumer->worker.callbacks->on_claimable(&consumer->worker);
    Py_RETURN_NONE;
}

static PyObject *method_read(struct consumer *consumer, PyObject *Py_UNUSED(unused))
{
    worker_read(&consumer->worker);
    Py_RETURN_NONE;
}

static PyObject *method_call_soon(struct consumer *consumer, PyObject *arguments,
                                  PyObject *keywords)
{
    consumer->loop_was_busy = true;
    return PyObject_Call(consumer->call_soon, arguments, keywords);
}

static PyObject *method_when_quiet(struct consumer *consumer, PyObject *callback)
{
    if (!consumer->on_quiet)
        consumer->on_quiet = PyList_New(0);
    exit_on(!consumer->on_quiet || PyList_Append(consumer->on_quiet, callback));
    schedule_turn(consumer);
    Py_RETURN_NONE;
}

static unsigned lane_of(PyObject *request)
{
    return Py_IS_TYPE(request, request_type) ? ((struct request *)request)->call.lane : 0;
}

static PyObject *method_count_waiting(struct consumer *consumer, PyObject *request)
{
    return PyLong_FromUnsignedLong(ring_count_claimable(&consumer->worker.ring, lane_of(request)));
}

static PyObject *method_claim_from_lane(struct consumer *consumer, PyObject *request)
{
    unsigned lane = lane_of(request);

    return PyBool_FromLong(worker_open_lanes(&consumer->worker) >> lane & 1 &&
                           ring_count_claimable(&consumer->worker.ring, lane) &&
                           claim(consumer, true));
}

static PyObject *method_has_siblings(struct consumer *consumer, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(ring_has_other_consumers(&consumer->worker.ring));
}

static PyObject *method_pause_lane(struct consumer *consumer, PyObject *request)
{
    worker_pause_lane(&consumer->worker, lane_of(request));
    Py_RETURN_NONE;
}

static PyObject *method_resume_lane(struct consumer *consumer, PyObject *request)
{
    worker_resume_lane(&consumer->worker, lane_of(request));
    Py_RETURN_NONE;
}

static PyObject *consumer_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static const struct worker_callbacks callbacks = {
        on_request, on_cancel, on_credit, on_message, on_control, on_claimable, on_blocking};
    static char *parameters[] = {"call_soon", "socket_fd",  "ring_fd",   "ring_index", "slots",
                                 "scope",     "on_request", "on_cancel", "on_control", NULL};
    struct consumer *self = (struct consumer *)PyType_GenericAlloc(type, 0);
    PyObject *slots;
    unsigned ring_index;
    int ring_fd;

    if (!self || !PyArg_ParseTupleAndKeywords(
                     arguments, keywords, "OiiIO!O!OOO", parameters, &self->call_soon,
                     &self->worker.fd, &ring_fd, &ring_index, &PyList_Type, &slots, &PyDict_Type,
                     &self->scope, &self->on_request, &self->on_cancel, &self->on_control))
        return NULL;
    Py_INCREF(self->call_soon);
    Py_INCREF(self->scope);
    Py_INCREF(self->on_request);
    Py_INCREF(self->on_cancel);
    Py_INCREF(self->on_control);

    self->worker.callbacks = &callbacks;
    self->worker.defers_begin = true; /* A claimed request's task starts on a later turn. */
    int error = worker_init(&self->worker, ring_fd, ring_index, (unsigned)PyList_Size(slots));
    if (error)
        return module_raise_errno(error);
    for (Py_ssize_t lane = 0; lane < PyList_Size(slots); lane++)
        self->worker.slots[lane] = (uint32_t)PyLong_AsLong(PyList_GetItem(slots, lane));
    self->asyncio = PyErr_Occurred() ? NULL : PyImport_ImportModule("asyncio");
    if (self->asyncio)
        self->take_turn = PyObject_GetAttrString((PyObject *)self, "_take_turn");
    return self->take_turn ? (PyObject *)self : NULL;
}

static PyMethodDef methods[] = {
    {"start_claiming", (PyCFunction)method_start_claiming, METH_NOARGS},
    {"read", (PyCFunction)method_read, METH_NOARGS},
    {"call_soon", (PyCFunction)(void (*)(void))method_call_soon, METH_VARARGS | METH_KEYWORDS},
    {"when_quiet", (PyCFunction)method_when_quiet, METH_O},
    {"count_waiting_in_lane_of", (PyCFunction)method_count_waiting, METH_O},
    {"claim_from_lane_of", (PyCFunction)method_claim_from_lane, METH_O},
    {"has_siblings", (PyCFunction)method_has_siblings, METH_NOARGS},
    {"pause_lane_of", (PyCFunction)method_pause_lane, METH_O},
    {"resume_lane_of", (PyCFunction)method_resume_lane, METH_O},
    {"_take_turn", (PyCFunction)method_take_turn, METH_NOARGS},
    {0},
};

static PyMemberDef members[] = {
    {"running", T_UINT, offsetof(struct consumer, worker.running), READONLY},
    {"claims_max", T_ULONGLONG, offsetof(struct consumer, worker.claims_max)},
    {0},
};

PyType_Spec consumer_spec = {
    .name = "hotdesk.worker._native.Consumer",
    .basicsize = sizeof(struct consumer),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, consumer_new}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}},
};
