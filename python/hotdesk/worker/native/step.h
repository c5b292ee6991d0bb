/* What an exchange's receive() and send() return: a coroutine written in C.
 *
 * Like any coroutine it does nothing until it is awaited. Then it tries its operation, and for as
 * long as that must wait, sleeps on a future that the exchange completes when something changes. */
#pragma once

#include "exchange.h"

extern PyType_Spec step_spec;

/* `message` is what to send, or NULL to receive. */
PyObject *step_new(struct exchange *exchange, PyObject *message);
