/* hotdesk.worker._native: a replica's path from the ring to the app and back. `_native.pyi` has the
 * Python side of the contract. It uses only the stable ABI of Python 3.10. */
#pragma once

#include <Python.h>

#include "base/bytes.h"

/* The headers of 3.12 and early 3.13 take no reference here, whatever ABI is asked for. A wheel
 * built with them would run None's count down to zero on 3.10 and 3.11, where it is mortal. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* Made once, when the module is imported. */
struct names {
    PyObject *type, *body, *more_body, *status, *headers, *state;
    PyObject *method, *path, *raw_path, *query_string, *http_version, *client, *server;
    PyObject *http_request, *http_disconnect, *response_start, *response_body;
    PyObject *version_1_0, *version_1_1;
};

extern struct names names;
extern PyObject *disconnected_error;
extern PyTypeObject *exchange_type, *step_type;

/* A zeroed instance of one of those types, and the end of its `tp_dealloc`. */
void *module_new(PyTypeObject *type);
void module_free(void *object);

/* Takes `value`, which may be NULL with an exception set. Returns 0 or -1. */
int module_set_item(PyObject *dict, PyObject *key, PyObject *value);

uint64_t module_now_ns(void);

static inline PyObject *module_bytes(struct bytes bytes)
{
    return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
}
