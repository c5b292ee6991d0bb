/* policy/queue/batch.h as a Python type, on the monotonic clock. */
#include "module.h"

#include "base/alloc.h"
#include "base/units.h"
#include "policy/queue/batch.h"

struct batch_policy {
    PyObject_HEAD
    struct batcher batcher;
};

static void policy_dealloc(struct batch_policy *policy)
{
    batch_fini(&policy->batcher);
    module_free(policy);
}

static PyObject *method_limit(struct batch_policy *policy, PyObject *arguments)
{
    struct batch_limits limits;
    double wait_s;

    if (!PyArg_ParseTuple(arguments, "IId", &limits.rows_max, &limits.concurrency, &wait_s))
        return NULL;
    limits.wait_ns = wait_s < 0 ? BATCH_WAIT_IF_IT_PAYS : units_ns(wait_s);
    policy->batcher.limits = limits;
    Py_RETURN_NONE;
}

static PyObject *method_add(struct batch_policy *policy, PyObject *arguments)
{
    unsigned long long id, group;
    unsigned rows, length;

    if (!PyArg_ParseTuple(arguments, "KKII", &id, &group, &rows, &length))
        return NULL;
    batch_add(&policy->batcher, (struct batch_call){id, group, rows, length, worker_now_ns()});
    Py_RETURN_NONE;
}

static PyObject *method_cancel(struct batch_policy *policy, PyObject *arguments)
{
    unsigned long long id;

    if (!PyArg_ParseTuple(arguments, "K", &id))
        return NULL;
    batch_cancel(&policy->batcher, id);
    Py_RETURN_NONE;
}

static PyObject *method_is_full(struct batch_policy *policy, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(batch_is_full(&policy->batcher));
}

static PyObject *method_wait_s(struct batch_policy *policy, PyObject *Py_UNUSED(unused))
{
    uint64_t now_ns = worker_now_ns(), due_ns = batch_due_ns(&policy->batcher, now_ns);

    if (due_ns == NEVER)
        Py_RETURN_NONE;
    return PyFloat_FromDouble(units_seconds(units_max(due_ns, now_ns) - now_ns));
}

static PyObject *method_choose(struct batch_policy *policy, PyObject *Py_UNUSED(unused))
{
    size_t waiting_count = policy->batcher.waiting_count;
    uint64_t *ids = alloc_zeroed(waiting_count + 1, sizeof *ids);
    size_t count = waiting_count ? batch_choose(&policy->batcher, ids) : 0;
    PyObject *packed = module_bytes((struct bytes){(char *)ids, count * sizeof *ids});

    free(ids);
    return packed;
}

static PyObject *method_start(struct batch_policy *policy, PyObject *arguments)
{
    uint64_t now_ns = worker_now_ns();
    const uint64_t *ids;
    Py_ssize_t ids_bytes;

    if (!PyArg_ParseTuple(arguments, "y#", &ids, &ids_bytes))
        return NULL;
    struct batch_size size =
        batch_start(&policy->batcher, ids, (size_t)ids_bytes / sizeof *ids, now_ns);
    return Py_BuildValue("IKK", size.calls, (unsigned long long)size.work,
                         (unsigned long long)now_ns);
}

static PyObject *method_finish(struct batch_policy *policy, PyObject *arguments)
{
    uint64_t now_ns = worker_now_ns();
    unsigned long long work, started_ns;
    struct batch_end end;
    int has_failed, ran_out_of_memory;

    if (!PyArg_ParseTuple(arguments, "(IKK)ppI", &end.size.calls, &work, &started_ns, &has_failed,
                          &ran_out_of_memory, &end.unclaimed))
        return NULL;
    end.size.work = work;
    end.took_ns = now_ns - started_ns;
    end.outcome = has_failed ? BATCH_FAILED : BATCH_SUCCEEDED;
    if (ran_out_of_memory)
        end.outcome = BATCH_RAN_OUT_OF_MEMORY;
    batch_finish(&policy->batcher, end, now_ns);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"limit", (PyCFunction)method_limit, METH_VARARGS},
    {"add", (PyCFunction)method_add, METH_VARARGS},
    {"cancel", (PyCFunction)method_cancel, METH_VARARGS},
    {"is_full", (PyCFunction)method_is_full, METH_NOARGS},
    {"wait_s", (PyCFunction)method_wait_s, METH_NOARGS},
    {"choose", (PyCFunction)method_choose, METH_NOARGS},
    {"start", (PyCFunction)method_start, METH_VARARGS},
    {"finish", (PyCFunction)method_finish, METH_VARARGS},
    {0},
};

PyType_Spec batch_policy_spec = {
    .name = "hotdesk.worker._native.BatchPolicy",
    .basicsize = sizeof(struct batch_policy),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                             {Py_tp_dealloc, policy_dealloc},
                             {Py_tp_methods, methods},
                             {0}},
};
