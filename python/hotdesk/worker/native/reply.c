#include "reply.h"

#include "puller.h"

enum { HEAD_BYTES_MAX = 1 << 20 };

#define LENGTH_UNKNOWN UINT64_MAX

static int fail(PyObject *kind, const char *message)
{
    PyErr_SetString(kind, message);
    return -1;
}

/* Returns a reference to the object that `*bytes` points into, or NULL. */
static PyObject *view_bytes(PyObject *object, struct bytes *bytes)
{
    PyObject *owner = PyBytes_Check(object) ? Py_NewRef(object) : PyBytes_FromObject(object);
    if (owner)
        *bytes = (struct bytes){PyBytes_AsString(owner), (size_t)PyBytes_Size(owner)};
    return owner;
}

static int add_header_part(struct buffer *head, PyObject *header, Py_ssize_t index)
{
    struct bytes bytes;
    PyObject *part = PySequence_GetItem(header, index);
    PyObject *owner = part ? view_bytes(part, &bytes) : NULL;
    int result = owner ? 0 : -1;

    if (owner && buffer_size(head) + bytes.size > HEAD_BYTES_MAX)
        result = fail(PyExc_ValueError, "the response's headers are larger than 1 MiB");
    else if (owner)
        buffer_add_sized(head, bytes);
    Py_XDECREF(owner);
    Py_XDECREF(part);
    return result;
}

static int add_headers(struct buffer *head, PyObject *headers)
{
    PyObject *each = PyObject_GetIter(headers), *header;
    int error = each ? 0 : -1;

    while (!error && (header = PyIter_Next(each))) {
        error = add_header_part(head, header, 0) || add_header_part(head, header, 1);
        Py_DECREF(header);
    }
    Py_XDECREF(each);
    return PyErr_Occurred() ? -1 : 0;
}

/* The core refuses a Content-Length that is not a number, whatever is made of it here. */
static uint64_t declared_length(int64_t status, struct bytes headers)
{
    struct bytes name, value;

    if (status == 204 || status == 304)
        return 0;
    while (bytes_take_pair(&headers, &name, &value)) {
        if (!bytes_equal_nocase(name, BYTES("content-length")))
            continue;
        uint64_t length = 0;
        for (size_t i = 0; i < value.size; i++)
            length = length * 10 + (uint64_t)(value.data[i] - '0');
        return length;
    }
    return LENGTH_UNKNOWN;
}

static void send_body(struct exchange *exchange, struct bytes body, bool last)
{
    exchange->uncredited_bytes += body.size;
    if (body.size > WIRE_PIECE_BYTES) {
        struct wire_announcement coming = {body.size, last};
        struct wire_header header = {sizeof coming, WIRE_ANNOUNCE, 0, exchange->claim.id};
        puller_write(exchange->consumer, (struct bytes[]){BYTES_OF(header), BYTES_OF(coming)}, 2);
    }
    do {
        struct bytes head =
            exchange->reply == REPLY_HELD ? buffer_bytes(&exchange->head) : BYTES("");
        struct bytes piece = {body.data,
                              body.size < WIRE_PIECE_BYTES ? body.size : WIRE_PIECE_BYTES};
        body = bytes_after(body, piece.size);

        struct wire_header header = {
            .size = (uint32_t)(head.size + piece.size),
            .type = WIRE_REPLY,
            .flags = (head.size ? WIRE_HEAD : 0) | (last && !body.size ? WIRE_LAST : 0),
            .id = exchange->claim.id,
        };
        puller_write(exchange->consumer, (struct bytes[]){BYTES_OF(header), head, piece}, 3);
        exchange->reply = REPLY_STARTED;
    } while (body.size);
}

static int on_start(struct exchange *exchange, PyObject *message)
{
    PyObject *status = PyDict_GetItem(message, names.status);
    PyObject *headers = PyDict_GetItem(message, names.headers);
    struct buffer *head = &exchange->head;

    if (exchange->reply != REPLY_UNSTARTED)
        return fail(PyExc_RuntimeError, "'http.response.start' was sent twice");
    if (!status)
        return fail(PyExc_RuntimeError, "'http.response.start' has no 'status'");
    struct wire_reply fixed = {exchange->claim.claimed_ns, PyLong_AsLong(status)};
    if (fixed.status == -1 && PyErr_Occurred())
        return -1;

    buffer_clear(head);
    buffer_add(head, BYTES_OF(fixed));
    buffer_add_sized(head, BYTES(""));
    size_t headers_start = head->end;
    if (headers && headers != Py_None && add_headers(head, headers))
        return -1;
    uint32_t size = (uint32_t)(head->end - headers_start);
    memcpy(head->memory + headers_start - sizeof size, &size, sizeof size);
    exchange->unsent_bytes =
        declared_length(fixed.status, (struct bytes){head->memory + headers_start, size});

    /* A body of known length follows at once, but a stream's first piece may take long. */
    exchange->reply = REPLY_HELD;
    if (exchange->unsent_bytes == LENGTH_UNKNOWN) {
        send_body(exchange, BYTES(""), false);
        puller_allow_company(exchange->consumer);
    }
    return 0;
}

/* A client that has every byte may leave at once, which must not cancel what the app does next. So
 * the reply ends with its last byte, even if the app says that there is more. */
static int add_body(struct exchange *exchange, struct bytes body, bool has_more)
{
    if (exchange->reply == REPLY_WHOLE)
        return body.size ? fail(PyExc_RuntimeError, "the body is longer than its Content-Length")
                         : 0;

    bool is_whole = body.size >= exchange->unsent_bytes;
    send_body(exchange, body, is_whole || !has_more);
    if (is_whole)
        exchange->reply = REPLY_WHOLE;
    else
        exchange->unsent_bytes -= body.size;
    return 0;
}

static int on_body(struct exchange *exchange, PyObject *message)
{
    PyObject *object = PyDict_GetItem(message, names.body), *owner = NULL;
    PyObject *more = PyDict_GetItem(message, names.more_body);
    struct bytes body = BYTES("");

    if (exchange->reply == REPLY_UNSTARTED)
        return fail(PyExc_RuntimeError, "'http.response.body' came before 'http.response.start'");
    int has_more = more ? PyObject_IsTrue(more) : 0;
    if (object && has_more >= 0)
        owner = view_bytes(object, &body);
    if (has_more < 0 || (object && !owner))
        return -1;

    int error = add_body(exchange, body, has_more);
    Py_XDECREF(owner);
    if (error)
        return -1;
    if (!has_more)
        return exchange_end_reply(exchange);
    puller_glance(exchange->consumer);
    return 0;
}

static bool is_named(PyObject *type, PyObject *name)
{
    return type && (type == name || (PyUnicode_Check(type) && !PyUnicode_Compare(type, name)));
}

static int on_message(struct exchange *exchange, PyObject *message)
{
    PyObject *type = PyDict_GetItem(message, names.type);

    if (is_named(type, names.response_body))
        return on_body(exchange, message);
    if (is_named(type, names.response_start))
        return on_start(exchange, message);
    PyErr_Format(PyExc_RuntimeError, "unexpected ASGI message of type %R", type ? type : Py_None);
    return -1;
}

int reply_send(struct exchange *exchange, PyObject *message)
{
    if (exchange->is_gone)
        return fail(disconnected_error, "the client has left, or the request has timed out");
    if (exchange->reply == REPLY_ENDED)
        return fail(PyExc_RuntimeError, "an ASGI message was sent after the response had ended");
    if (PyDict_Check(message))
        return on_message(exchange, message);

    PyObject *copy = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, message, NULL);
    int result = copy ? on_message(exchange, copy) : -1;
    Py_XDECREF(copy);
    return result;
}

bool reply_awaits_credit(const struct exchange *exchange)
{
    return exchange->reply == REPLY_STARTED && !exchange->is_gone &&
           exchange->uncredited_bytes >= WIRE_WINDOW_BYTES;
}
