#include "step.h"

#include "reply.h"

/* An app may stream for ever to a client that has left, and await nothing else. Pausing it now and
 * then lets the loop run, and with it whatever listens for the disconnect. */
enum { DROPS_PER_PAUSE = 64 };
#define PAUSE_S 0.005

struct step {
    PyObject_HEAD
    struct exchange *exchange;
    PyObject *message; /* Until it has been sent. */
    bool is_receive;
};

PyObject *step_new(struct exchange *exchange, PyObject *message)
{
    struct step *step = module_new(step_type);
    if (step) {
        step->exchange = (struct exchange *)Py_NewRef((PyObject *)exchange);
        step->message = Py_XNewRef(message);
        step->is_receive = !message;
    }
    return (PyObject *)step;
}

static void step_dealloc(struct step *step)
{
    Py_DECREF(step->exchange);
    Py_XDECREF(step->message);
    module_free(step);
}

static PySendResult wait_for_change(struct step *step, PyObject **result)
{
    PyObject *future = exchange_new_waiter(step->exchange);
    PyObject *awaiting = future ? PyObject_CallMethod(future, "__await__", NULL) : NULL;

    *result = awaiting ? PyIter_Next(awaiting) : NULL;
    Py_XDECREF(awaiting);
    Py_XDECREF(future);
    return *result ? PYGEN_NEXT : PYGEN_ERROR;
}

static PySendResult step_advance(struct step *step, PyObject *sent, PyObject **result)
{
    (void)sent;
    *result = NULL;
    if (step->is_receive) {
        if (exchange_must_wait_to_receive(step->exchange))
            return wait_for_change(step, result);
        *result = exchange_receive(step->exchange);
        return *result ? PYGEN_RETURN : PYGEN_ERROR;
    }

    if (step->message && step->exchange->is_gone && !step->exchange->is_cancelled) {
        Py_CLEAR(step->message);
        if (step->exchange->dropped_count++ % DROPS_PER_PAUSE == 0)
            return exchange_notify_later(step->exchange, PAUSE_S) ? PYGEN_ERROR
                                                                  : wait_for_change(step, result);
    } else if (step->message) {
        int error = reply_send(step->exchange, step->message);
        Py_CLEAR(step->message);
        if (error)
            return PYGEN_ERROR;
    }
    if (reply_awaits_credit(step->exchange))
        return wait_for_change(step, result);
    *result = Py_NewRef(Py_None);
    return PYGEN_RETURN;
}

/* An iterator that returns None may end with no exception, which saves making one. */
static PyObject *step_next(struct step *step)
{
    PyObject *result;

    if (step_advance(step, NULL, &result) != PYGEN_RETURN)
        return result;
    if (result != Py_None)
        PyErr_SetObject(PyExc_StopIteration, result);
    Py_DECREF(result);
    return NULL;
}

static PyObject *step_send(struct step *step, PyObject *sent)
{
    (void)sent;
    PyObject *yielded = step_next(step);
    if (!yielded && !PyErr_Occurred())
        PyErr_SetNone(PyExc_StopIteration);
    return yielded;
}

static PyObject *step_throw(struct step *step, PyObject *arguments)
{
    PyObject *kind, *error = NULL, *traceback = NULL;

    (void)step;
    if (!PyArg_UnpackTuple(arguments, "throw", 1, 3, &kind, &error, &traceback))
        return NULL;
    if (PyExceptionInstance_Check(kind))
        PyErr_SetObject((PyObject *)Py_TYPE(kind), kind);
    else
        PyErr_SetObject(kind, error);
    return NULL;
}

static PyObject *step_close(struct step *step, PyObject *unused)
{
    (void)step, (void)unused;
    Py_RETURN_NONE;
}

/* With these three, asyncio takes it for a coroutine, as in `create_task(receive())`. */
static PyMethodDef methods[] = {
    {"send", (PyCFunction)step_send, METH_O, NULL},
    {"throw", (PyCFunction)step_throw, METH_VARARGS, NULL},
    {"close", (PyCFunction)step_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec step_spec = {
    .name = "hotdesk.worker._native.Step",
    .basicsize = sizeof(struct step),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, step_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_iter, PyObject_SelfIter},
                             {Py_tp_iternext, step_next},
                             {Py_am_await, PyObject_SelfIter},
                             {Py_am_send, step_advance},
                             {0}},
};
