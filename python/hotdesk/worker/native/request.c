#include "module.h"

#include <structmember.h>

static void request_dealloc(struct request *request)
{
    Py_XDECREF(request->request_id);
    Py_XDECREF(request->headers);
    Py_XDECREF(request->task);
    Py_XDECREF(request->on_message);
    Py_XDECREF(request->changed);
    Py_DECREF(request->consumer);
    module_free(request);
}

static PyObject *method_receive(struct request *request, PyObject *Py_UNUSED(unused))
{
    return asgi_awaitable_new(request, NULL);
}

static PyObject *method_begin(struct request *request, PyObject *Py_UNUSED(unused))
{
    worker_begin(&request->call);
    Py_RETURN_NONE;
}

/* Reports a failure. After the reply, does so only if threads still hold the slot and may hang. */
static PyObject *method_fail(struct request *request, PyObject *Py_UNUSED(unused))
{
    if (request->call.reply != WORKER_REPLY_ENDED || request->threads)
        worker_fail(&request->call);
    return asgi_notify(request) ? NULL : Py_NewRef(Py_None);
}

static PyObject *method_grant_credit(struct request *request, PyObject *count)
{
    uint64_t size_bytes = PyLong_AsUnsignedLongLong(count);

    if (PyErr_Occurred())
        return NULL;
    worker_grant_credit(&request->call, size_bytes);
    Py_RETURN_NONE;
}

static PyObject *method_end(struct request *request, PyObject *Py_UNUSED(unused))
{
    if (request->has_ended)
        Py_RETURN_NONE;
    request->has_ended = request->has_received_body = true;
    Py_CLEAR(request->body);
    Py_CLEAR(request->task);
    Py_CLEAR(request->on_message);
    if (asgi_notify(request))
        return NULL;
    worker_end(&request->call);
    Py_DECREF(request); /* The worker's reference. */
    Py_RETURN_NONE;
}

static PyObject *get_request_id(struct request *request, void *Py_UNUSED(unused))
{
    return PyUnicode_FromEncodedObject(request->request_id, "latin-1", NULL);
}

static PyObject *get_is_answered(struct request *request, void *Py_UNUSED(unused))
{
    return PyBool_FromLong(request->call.reply == WORKER_REPLY_ENDED);
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)method_begin, METH_NOARGS},
    {"receive", (PyCFunction)method_receive, METH_NOARGS},
    {"send", (PyCFunction)asgi_awaitable_new, METH_O},
    {"fail", (PyCFunction)method_fail, METH_NOARGS},
    {"grant_credit", (PyCFunction)method_grant_credit, METH_O},
    {"end", (PyCFunction)method_end, METH_NOARGS},
    {0},
};

static PyMemberDef members[] = {
    {"id", T_ULONGLONG, offsetof(struct request, call.id), READONLY},
    {"kind", T_UBYTE, offsetof(struct request, kind), READONLY},
    {"arrived_ns", T_ULONGLONG, offsetof(struct request, arrived_ns), READONLY},
    {"headers", T_OBJECT, offsetof(struct request, headers), READONLY},
    {"is_abandoned", T_BOOL, offsetof(struct request, call.is_abandoned), READONLY},
    {"is_listening", T_BOOL, offsetof(struct request, is_listening), READONLY},
    {"task", T_OBJECT, offsetof(struct request, task)},
    {"on_message", T_OBJECT, offsetof(struct request, on_message)},
    {"threads", T_INT, offsetof(struct request, threads)},
    {"is_cancelled", T_BOOL, offsetof(struct request, is_cancelled)},
    {0},
};

static PyGetSetDef properties[] = {
    {"request_id", (getter)get_request_id},
    {"is_answered", (getter)get_is_answered},
    {0},
};

PyType_Spec request_spec = {
    .name = "hotdesk.worker._native.Request",
    .basicsize = sizeof(struct request),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, request_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_members, members},
                             {Py_tp_getset, properties},
                             {0}},
};
