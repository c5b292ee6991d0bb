/* Turns the app's ASGI messages into frames for the core, which checks what they say. */
#pragma once

#include "exchange.h"

/* Returns 0, or -1 with an exception set: `Disconnected` if no one waits for the reply. */
int reply_send(struct exchange *exchange, PyObject *message);

/* Whether a stream is so far ahead of its reader that the app must pause. */
bool reply_awaits_credit(const struct exchange *exchange);
