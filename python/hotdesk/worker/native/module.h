/* hotdesk.worker._native: binds worker/worker.h to asyncio and ASGI. `_native.pyi` describes the
 * Python side. Only the stable ABI of Python 3.10 is used.
 *
 *   consumer.c      Drives a worker from an event loop, and decides when to claim
 *   request.c       The Request type
 *   asgi.c          A request's receive() and send()
 *   scope.c         A request's ASGI scope
 *   batch_policy.c  policy/queue/batch.h as a Python type
 *
 * A function that returns an int returns 0, or -1 with an exception set. */
#pragma once

#include <Python.h>

#include "worker/worker.h"

/* Make Py_RETURN_NONE take a reference. Python 3.12's and early 3.13's headers do not, even for the
 * stable ABI, so a wheel built with them would free None on 3.10 and 3.11, where it is mortal. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* A consumer lasts until the process exits. Only its event loop's thread uses it. */
struct consumer {
    PyObject_HEAD
    PyObject *asyncio, *call_soon, *take_turn, *scope;
    PyObject *on_request, *on_cancel, *on_control;
    PyObject *on_quiet; /* A list of callbacks, or NULL. */
    bool awaits_turn, loop_was_busy;
    unsigned busy_turns;
    uint64_t busy_since_ns, polled_ns;
    struct worker worker;
};

/* The worker holds a reference from the claim until end(). After that a request refers to no task,
 * callback or future, so it needs no garbage collection. */
struct request {
    PyObject_HEAD
    struct worker_request call;
    struct consumer *consumer;
    uint64_t arrived_ns;
    PyObject *request_id, *headers;
    PyObject *body;         /* NULL once it has been received, and if it was spilled to a file. */
    PyObject *changed;      /* The asyncio.Event that receive() and send() wait on, or NULL. */
    unsigned dropped_count; /* Messages that the app sent after the request was abandoned. */
    uint8_t kind;
    bool has_received_body, is_listening, has_ended;

    /* Set from Python. */
    PyObject *task, *on_message;
    int threads;
    bool is_cancelled;
};

/* Interned strings, made when the module is imported. */
extern struct names {
    PyObject *type, *body, *more_body, *status, *headers, *state;
    PyObject *method, *path, *raw_path, *query_string, *http_version, *client, *server;
    PyObject *http_request, *http_disconnect, *response_start, *response_body;
} names;

extern PyObject *disconnected_error;
extern PyTypeObject *request_type, *awaitable_type;
extern PyType_Spec consumer_spec, request_spec, awaitable_spec, batch_policy_spec;

/* Returns a copy of `common` and of its "state", with the request's own keys. Also sets the
 * request's `headers` and `request_id`. */
PyObject *scope_new(const struct worker_incoming *incoming, PyObject *common,
                    struct request *request);

/* Returns a coroutine that sends `message`, or that receives if `message` is NULL. */
PyObject *asgi_awaitable_new(struct request *request, PyObject *message);

/* Resumes every receive() and send() that is waiting on the request. */
int asgi_notify(struct request *request);

/* Frees an object, as the last step of its `tp_dealloc`. */
static inline void module_free(void *object)
{
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

/* Releases the result of a Python call. Returns -1 if that is NULL, since the call raised. */
static inline int module_discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Sets a dict's item. Takes `value`, which may be NULL with an exception set. */
static inline int module_set_item(PyObject *dict, PyObject *key, PyObject *value)
{
    int result = value ? PyDict_SetItem(dict, key, value) : -1;
    Py_XDECREF(value);
    return result;
}

static inline PyObject *module_bytes(struct bytes bytes)
{
    return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
}

static inline PyObject *module_raise_errno(int negative_errno)
{
    errno = -negative_errno;
    return PyErr_SetFromErrno(PyExc_OSError);
}
