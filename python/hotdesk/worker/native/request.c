#include "exchange.h"

#include "puller.h"
#include "step.h"

#include <structmember.h>
#include <unistd.h>

enum { FILE_PIECE_BYTES = 1 << 20 };

struct exchange *exchange_new(struct consumer *consumer, struct claim claim,
                              const struct scope_source *source, int body_fd)
{
    struct exchange *exchange = module_new(exchange_type);
    if (!exchange)
        return NULL;

    exchange->consumer = (struct consumer *)Py_NewRef((PyObject *)consumer);
    exchange->claim = claim;
    exchange->body_fd = body_fd;
    exchange->arrived_ns = source->fixed.arrived_ns;
    exchange->body_bytes = source->fixed.body_bytes;
    if (!source->fixed.is_in_file) {
        exchange->body = module_bytes(source->body);
        if (!exchange->body)
            Py_CLEAR(exchange);
    }
    return exchange;
}

static void drop_body(struct exchange *exchange)
{
    Py_CLEAR(exchange->body);
    if (exchange->body_fd >= 0)
        close(exchange->body_fd);
    exchange->body_fd = -1;
    exchange->has_received_body = true;
}

static void exchange_dealloc(struct exchange *exchange)
{
    drop_body(exchange);
    buffer_fini(&exchange->head);
    Py_XDECREF(exchange->request_id);
    Py_XDECREF(exchange->headers);
    Py_XDECREF(exchange->task);
    Py_XDECREF(exchange->on_message);
    Py_XDECREF(exchange->waiters);
    Py_DECREF(exchange->consumer);
    module_free(exchange);
}

/* ---- Waiting ---- */

/* Returns 1, 0 or -1. */
static int is_done(PyObject *future)
{
    PyObject *answer = PyObject_CallMethod(future, "done", NULL);
    int done = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return done;
}

PyObject *exchange_new_waiter(struct exchange *exchange)
{
    if (!exchange->waiters)
        exchange->waiters = PyList_New(0);
    if (!exchange->waiters)
        return NULL;

    /* An app that polls for a disconnect leaves a cancelled future behind each time. */
    for (Py_ssize_t i = PyList_Size(exchange->waiters); i-- > 0;) {
        int done = is_done(PyList_GetItem(exchange->waiters, i));
        if (done < 0 || (done && PySequence_DelItem(exchange->waiters, i)))
            return NULL;
    }
    PyObject *future = PyObject_CallMethod(exchange->consumer->loop, "create_future", NULL);
    if (future && PyList_Append(exchange->waiters, future))
        Py_CLEAR(future);
    return future;
}

int exchange_notify(struct exchange *exchange)
{
    PyObject *waiters = exchange->waiters;
    int result = 0;

    exchange->waiters = NULL;
    for (Py_ssize_t i = 0; waiters && result >= 0 && i < PyList_Size(waiters); i++) {
        PyObject *future = PyList_GetItem(waiters, i);
        result = is_done(future);
        if (result == 0) {
            PyObject *none = PyObject_CallMethod(future, "set_result", "O", Py_None);
            result = none ? 0 : -1;
            Py_XDECREF(none);
        }
    }
    Py_XDECREF(waiters);
    return result < 0 ? -1 : 0;
}

int exchange_notify_later(struct exchange *exchange, double delay_s)
{
    PyObject *timer = PyObject_CallMethod(exchange->consumer->loop, "call_later", "dN", delay_s,
                                          PyObject_GetAttrString((PyObject *)exchange, "_notify"));
    Py_XDECREF(timer);
    return timer ? 0 : -1;
}

int exchange_end_reply(struct exchange *exchange)
{
    exchange->reply = REPLY_ENDED;
    return exchange_notify(exchange);
}

/* ---- Receiving ---- */

bool exchange_must_wait_to_receive(struct exchange *exchange)
{
    if (!exchange->has_received_body || exchange->reply == REPLY_ENDED || exchange->has_ended)
        return false;
    exchange->is_listening = true;
    return !exchange->is_gone;
}

static PyObject *read_piece(struct exchange *exchange)
{
    uint64_t left = exchange->body_bytes - exchange->received_bytes;
    size_t size = left < FILE_PIECE_BYTES ? left : FILE_PIECE_BYTES;
    PyObject *piece = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!piece)
        return NULL;

    errno = EIO; /* If the file is short. */
    ssize_t got =
        pread(exchange->body_fd, PyBytes_AsString(piece), size, (off_t)exchange->received_bytes);
    if (got != (ssize_t)size) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(piece);
    }
    return piece;
}

PyObject *exchange_receive(struct exchange *exchange)
{
    PyObject *message = PyDict_New();
    if (!message)
        return NULL;
    if (exchange->has_received_body || exchange->is_gone) {
        if (PyDict_SetItem(message, names.type, names.http_disconnect))
            Py_CLEAR(message);
        return message;
    }

    PyObject *piece = exchange->body ? Py_NewRef(exchange->body) : read_piece(exchange);
    if (piece)
        exchange->received_bytes += (uint64_t)PyBytes_Size(piece);
    bool has_more = !exchange->body && exchange->received_bytes < exchange->body_bytes;
    if (!has_more)
        drop_body(exchange);
    if (module_set_item(message, names.body, piece) ||
        PyDict_SetItem(message, names.type, names.http_request) ||
        PyDict_SetItem(message, names.more_body, has_more ? Py_True : Py_False))
        Py_CLEAR(message);
    return message;
}

/* ---- Methods ---- */

static PyObject *method_receive(struct exchange *exchange, PyObject *unused)
{
    (void)unused;
    return step_new(exchange, NULL);
}

static PyObject *method_begin(struct exchange *exchange, PyObject *unused)
{
    (void)unused;
    ring_publish_started(&exchange->consumer->ring, exchange->claim.id);
    Py_RETURN_NONE;
}

static PyObject *method_fail(struct exchange *exchange, PyObject *unused)
{
    (void)unused;
    if ((exchange->reply != REPLY_ENDED || exchange->threads) && !exchange->is_gone) {
        puller_signal(exchange->consumer, WIRE_FAILED, exchange->claim.id);
        exchange->has_failed = true;
    }
    if (exchange_end_reply(exchange))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *method_grant_credit(struct exchange *exchange, PyObject *count)
{
    uint64_t credit_bytes = PyLong_AsUnsignedLongLong(count);
    struct wire_header header = {sizeof credit_bytes, WIRE_CREDIT, 0, exchange->claim.id};

    if (PyErr_Occurred())
        return NULL;
    puller_write(exchange->consumer, (struct bytes[]){BYTES_OF(header), BYTES_OF(credit_bytes)}, 2);
    Py_RETURN_NONE;
}

static PyObject *method_end(struct exchange *exchange, PyObject *unused)
{
    (void)unused;
    if (exchange->has_ended)
        Py_RETURN_NONE;
    exchange->has_ended = true;
    drop_body(exchange);
    Py_CLEAR(exchange->task);
    Py_CLEAR(exchange->on_message);
    if (exchange_notify(exchange))
        return NULL;
    puller_release(exchange->consumer, exchange);
    Py_RETURN_NONE;
}

static PyObject *method_notify(struct exchange *exchange, PyObject *unused)
{
    (void)unused;
    return exchange_notify(exchange) ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_request_id(struct exchange *exchange, void *unused)
{
    (void)unused;
    return PyUnicode_FromEncodedObject(exchange->request_id, "latin-1", NULL);
}

static PyObject *get_is_answered(struct exchange *exchange, void *unused)
{
    (void)unused;
    return PyBool_FromLong(exchange->reply == REPLY_ENDED);
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)method_begin, METH_NOARGS, NULL},
    {"receive", (PyCFunction)method_receive, METH_NOARGS, NULL},
    {"send", (PyCFunction)step_new, METH_O, NULL},
    {"fail", (PyCFunction)method_fail, METH_NOARGS, NULL},
    {"grant_credit", (PyCFunction)method_grant_credit, METH_O, NULL},
    {"end", (PyCFunction)method_end, METH_NOARGS, NULL},
    {"_notify", (PyCFunction)method_notify, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"id", T_ULONGLONG, offsetof(struct exchange, claim.id), READONLY, NULL},
    {"arrived_ns", T_ULONGLONG, offsetof(struct exchange, arrived_ns), READONLY, NULL},
    {"task", T_OBJECT, offsetof(struct exchange, task), 0, NULL},
    {"headers", T_OBJECT, offsetof(struct exchange, headers), READONLY, NULL},
    {"on_message", T_OBJECT, offsetof(struct exchange, on_message), 0, NULL},
    {"threads", T_INT, offsetof(struct exchange, threads), 0, NULL},
    {"is_abandoned", T_BOOL, offsetof(struct exchange, is_gone), READONLY, NULL},
    {"is_cancelled", T_BOOL, offsetof(struct exchange, is_cancelled), 0, NULL},
    {"is_listening", T_BOOL, offsetof(struct exchange, is_listening), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"request_id", (getter)get_request_id, NULL, NULL, NULL},
    {"is_answered", (getter)get_is_answered, NULL, NULL, NULL},
    {0},
};

PyType_Spec exchange_spec = {
    .name = "hotdesk.worker._native.Request",
    .basicsize = sizeof(struct exchange),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, exchange_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_members, members},
                             {Py_tp_getset, properties},
                             {0}},
};
