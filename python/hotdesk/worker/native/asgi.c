/* A request's receive() and send(), which return a coroutine written in C.
 *
 * Like any coroutine, it does nothing until it is awaited. Then it tries its operation. If that
 * must wait, it sleeps until asgi_notify() and tries again. */
#include "module.h"

#include "base/units.h"

enum { FILE_PIECE_BYTES = 1 << 20, HEADERS_BYTES_MAX = 1 << 20 };

/* A stream that never lets the loop run still reads from the core this often. */
#define POLL_NS MS(5)

/* An app may stream for ever to a client that has left, and await nothing else. Pausing it now and
 * then lets the loop run, and with it whatever listens for the disconnect. */
enum { DROPS_PER_PAUSE = 64 };
#define PAUSE_S 0.005

struct awaitable {
    PyObject_HEAD
    struct request *request;
    PyObject *message; /* NULL once it has been sent. */
    PyObject *waiting; /* The asyncio coroutine that this one is suspended in, or NULL. */
    bool is_receive;
};

static int raise_error(PyObject *kind, const char *message)
{
    PyErr_SetString(kind, message);
    return -1;
}

/* ---- Waiting ---- */

/* Suspends in `coroutine`, which it takes. The coroutine is never resumed: dropping it runs its
 * clean-up, whether the wait ended or was cancelled. */
static PySendResult suspend_in(struct awaitable *self, PyObject *coroutine, PyObject **result)
{
    self->waiting = coroutine;
    return coroutine ? PyIter_Send(coroutine, Py_None, result) : PYGEN_ERROR;
}

static PySendResult wait_for_change(struct awaitable *self, PyObject **result)
{
    struct request *request = self->request;

    if (!request->changed)
        request->changed = PyObject_CallMethod(request->consumer->asyncio, "Event", NULL);
    if (!request->changed)
        return PYGEN_ERROR;
    return suspend_in(self, PyObject_CallMethod(request->changed, "wait", NULL), result);
}

int asgi_notify(struct request *request)
{
    int error =
        request->changed && module_discard(PyObject_CallMethod(request->changed, "set", NULL));

    Py_CLEAR(request->changed);
    return -error;
}

/* ---- Receiving ---- */

static PyObject *read_piece(struct worker_request *call)
{
    size_t size = units_min(call->unread_bytes, FILE_PIECE_BYTES);
    PyObject *piece = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    int error = piece ? worker_read_body(call, PyBytes_AsString(piece), size) : 0;

    if (!error)
        return piece;
    Py_DECREF(piece);
    return module_raise_errno(error);
}

static int fill_received_message(struct request *request, PyObject *message)
{
    if (request->has_received_body || request->call.is_abandoned)
        return PyDict_SetItem(message, names.type, names.http_disconnect);

    PyObject *piece = request->body ? request->body : read_piece(&request->call);
    request->body = NULL;
    request->has_received_body = !request->call.unread_bytes;
    return module_set_item(message, names.body, piece) ||
           PyDict_SetItem(message, names.type, names.http_request) ||
           PyDict_SetItem(message, names.more_body,
                          request->has_received_body ? Py_False : Py_True);
}

static PySendResult advance_receive(struct awaitable *self, PyObject **result)
{
    struct request *request = self->request;

    if (request->has_received_body && request->call.reply != WORKER_REPLY_ENDED) {
        request->is_listening = true;
        if (!request->call.is_abandoned)
            return wait_for_change(self, result);
    }
    *result = PyDict_New();
    if (*result && fill_received_message(request, *result))
        Py_CLEAR(*result);
    return *result ? PYGEN_RETURN : PYGEN_ERROR;
}

/* ---- Sending ---- */

/* Returns a reference to the object that `*bytes` points into, or NULL. */
static PyObject *view_bytes(PyObject *object, struct bytes *bytes)
{
    PyObject *owner = PyBytes_Check(object) ? Py_NewRef(object) : PyBytes_FromObject(object);
    if (owner)
        *bytes = (struct bytes){PyBytes_AsString(owner), (size_t)PyBytes_Size(owner)};
    return owner;
}

static int add_header_part(struct buffer *encoded, PyObject *header, Py_ssize_t index)
{
    struct bytes bytes;
    PyObject *part = PySequence_GetItem(header, index);
    PyObject *owner = part ? view_bytes(part, &bytes) : NULL;
    int result = owner ? 0 : -1;

    if (owner && buffer_size(encoded) + bytes.size > HEADERS_BYTES_MAX)
        result = raise_error(PyExc_ValueError, "the response's headers are larger than 1 MiB");
    else if (owner)
        buffer_add_sized(encoded, bytes);
    Py_XDECREF(owner);
    Py_XDECREF(part);
    return result;
}

static int add_headers(struct buffer *encoded, PyObject *headers)
{
    PyObject *each = PyObject_GetIter(headers), *header;
    int error = each ? 0 : -1;

    while (!error && (header = PyIter_Next(each))) {
        error = add_header_part(encoded, header, 0) || add_header_part(encoded, header, 1);
        Py_DECREF(header);
    }
    Py_XDECREF(each);
    return PyErr_Occurred() ? -1 : 0;
}

static int send_start(struct request *request, PyObject *message)
{
    PyObject *status = PyDict_GetItem(message, names.status);
    PyObject *headers = PyDict_GetItem(message, names.headers);
    struct buffer encoded = {0};

    if (!status)
        return raise_error(PyExc_RuntimeError, "'http.response.start' has no 'status'");
    long number = PyLong_AsLong(status);
    if (number == -1 && PyErr_Occurred())
        return -1;
    int error = headers && headers != Py_None ? add_headers(&encoded, headers) : 0;
    if (!error && worker_reply(&request->call, number, &encoded))
        error = raise_error(PyExc_RuntimeError, "'http.response.start' was sent twice");
    buffer_fini(&encoded);
    return error;
}

static int send_body(struct request *request, PyObject *message)
{
    PyObject *object = PyDict_GetItem(message, names.body), *owner = NULL;
    PyObject *more = PyDict_GetItem(message, names.more_body);
    struct bytes body = BYTES("");

    int has_more = more ? PyObject_IsTrue(more) : 0;
    if (object && has_more >= 0)
        owner = view_bytes(object, &body);
    if (has_more < 0 || (object && !owner))
        return -1;

    int error = worker_write(&request->call, body, !has_more);
    Py_XDECREF(owner);
    if (error)
        return raise_error(PyExc_RuntimeError,
                           error == -EMSGSIZE
                               ? "the body is longer than its Content-Length"
                               : "'http.response.body' came before 'http.response.start'");
    if (!has_more)
        return asgi_notify(request);

    uint64_t now_ns = worker_now_ns();
    if (now_ns - request->consumer->polled_ns >= POLL_NS) {
        request->consumer->polled_ns = now_ns;
        worker_read(request->call.worker);
    }
    return 0;
}

static bool is_named(PyObject *type, PyObject *name)
{
    return type && (type == name || (PyUnicode_Check(type) && !PyUnicode_Compare(type, name)));
}

static int send_dict(struct request *request, PyObject *message)
{
    PyObject *type = PyDict_GetItem(message, names.type);

    if (is_named(type, names.response_body))
        return send_body(request, message);
    if (is_named(type, names.response_start))
        return send_start(request, message);
    PyErr_Format(PyExc_RuntimeError, "unexpected ASGI message of type %R", type ? type : Py_None);
    return -1;
}

static int send_message(struct request *request, PyObject *message)
{
    if (request->call.is_abandoned)
        return raise_error(disconnected_error, "the client has left, or the request has timed out");
    if (request->call.reply == WORKER_REPLY_ENDED)
        return raise_error(PyExc_RuntimeError,
                           "an ASGI message was sent after the response had ended");
    if (PyDict_Check(message))
        return send_dict(request, message);

    PyObject *copy = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, message, NULL);
    int result = copy ? send_dict(request, copy) : -1;
    Py_XDECREF(copy);
    return result;
}

/* ---- The coroutine ---- */

static PySendResult advance(struct awaitable *self, PyObject *Py_UNUSED(sent), PyObject **result)
{
    struct request *request = self->request;

    *result = NULL;
    Py_CLEAR(self->waiting);
    if (self->is_receive)
        return advance_receive(self, result);
    if (self->message && request->call.is_abandoned && !request->is_cancelled) {
        Py_CLEAR(self->message);
        if (request->dropped_count++ % DROPS_PER_PAUSE == 0)
            return suspend_in(
                self, PyObject_CallMethod(request->consumer->asyncio, "sleep", "d", PAUSE_S),
                result);
    } else if (self->message) {
        int error = send_message(request, self->message);
        Py_CLEAR(self->message);
        if (error)
            return PYGEN_ERROR;
    }
    if (worker_needs_credit(&request->call))
        return wait_for_change(self, result);
    *result = Py_NewRef(Py_None);
    return PYGEN_RETURN;
}

PyObject *asgi_awaitable_new(struct request *request, PyObject *message)
{
    struct awaitable *self = (struct awaitable *)PyType_GenericAlloc(awaitable_type, 0);
    if (self) {
        self->request = (struct request *)Py_NewRef((PyObject *)request);
        self->message = Py_XNewRef(message);
        self->is_receive = !message;
    }
    return (PyObject *)self;
}

static void awaitable_dealloc(struct awaitable *self)
{
    Py_DECREF(self->request);
    Py_XDECREF(self->message);
    Py_XDECREF(self->waiting);
    module_free(self);
}

/* Implements __next__. A result of None sets no StopIteration, which saves creating one. */
static PyObject *awaitable_next(struct awaitable *self)
{
    PyObject *result;

    if (advance(self, NULL, &result) != PYGEN_RETURN)
        return result;
    if (result != Py_None)
        PyErr_SetObject(PyExc_StopIteration, result);
    Py_DECREF(result);
    return NULL;
}

static PyObject *method_send(struct awaitable *self, PyObject *Py_UNUSED(sent))
{
    PyObject *yielded = awaitable_next(self);
    if (!yielded && !PyErr_Occurred())
        PyErr_SetNone(PyExc_StopIteration);
    return yielded;
}

static PyObject *method_throw(struct awaitable *self, PyObject *arguments)
{
    PyObject *kind, *error = NULL, *traceback = NULL;

    if (!PyArg_UnpackTuple(arguments, "throw", 1, 3, &kind, &error, &traceback))
        return NULL;
    Py_CLEAR(self->waiting);
    if (PyExceptionInstance_Check(kind))
        PyErr_SetObject((PyObject *)Py_TYPE(kind), kind);
    else
        PyErr_SetObject(kind, error);
    return NULL;
}

static PyObject *method_close(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(unused))
{
    Py_RETURN_NONE;
}

/* send, throw and close make asyncio accept the type as a coroutine: `create_task(receive())`. */
static PyMethodDef methods[] = {
    {"send", (PyCFunction)method_send, METH_O},
    {"throw", (PyCFunction)method_throw, METH_VARARGS},
    {"close", method_close, METH_NOARGS},
    {0},
};

PyType_Spec awaitable_spec = {
    .name = "hotdesk.worker._native.Awaitable",
    .basicsize = sizeof(struct awaitable),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, awaitable_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_iter, PyObject_SelfIter},
                             {Py_tp_iternext, awaitable_next},
                             {Py_am_await, PyObject_SelfIter},
                             {Py_am_send, advance},
                             {0}},
};
