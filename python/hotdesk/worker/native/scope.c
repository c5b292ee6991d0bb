#include "scope.h"

#include "base/url.h"

/* Methods and addresses rarely differ from one request to the next. */
struct remembered {
    char text[48];
    size_t size;
    PyObject *string;
};

static PyObject *string_for(struct remembered *last, struct bytes text)
{
    if (last->string && bytes_equal(text, (struct bytes){last->text, last->size}))
        return Py_NewRef(last->string);

    PyObject *string = PyUnicode_DecodeLatin1(text.data, (Py_ssize_t)text.size, NULL);
    if (string && text.size <= sizeof last->text) {
        Py_XDECREF(last->string);
        last->string = Py_NewRef(string);
        last->size = text.size;
        memcpy(last->text, text.data, text.size);
    }
    return string;
}

/* Takes both, either of which may be NULL. */
static PyObject *pair(PyObject *first, PyObject *second)
{
    PyObject *both = first && second ? PyTuple_Pack(2, first, second) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return both;
}

static PyObject *list_headers(struct bytes pairs, PyObject **request_id)
{
    PyObject *headers = PyList_New(0);
    struct bytes name, value;

    while (headers && bytes_take_pair(&pairs, &name, &value)) {
        PyObject *header = pair(module_bytes(name), module_bytes(value));
        if (!header || PyList_Append(headers, header))
            Py_CLEAR(headers);
        else if (!pairs.size) /* The core puts it last. */
            *request_id = Py_NewRef(PyTuple_GetItem(header, 1));
        Py_XDECREF(header);
    }
    return headers;
}

int scope_decode(struct bytes payload, struct scope_source *source)
{
    if (bytes_take(&payload, &source->fixed, sizeof source->fixed) &&
        bytes_take_pair(&payload, &source->method, &source->target) &&
        bytes_take_pair(&payload, &source->client, &source->server) &&
        bytes_take_sized(&payload, &source->headers)) {
        source->body = payload;
        if (source->fixed.kind != WIRE_KIND_HTTP)
            source->method =
                source->fixed.kind == WIRE_KIND_CALL ? BYTES("CALL") : BYTES("WEBSOCKET");
        return 0;
    }
    PyErr_SetString(PyExc_RuntimeError, "a request was damaged in the memory shared with hotdesk");
    return -1;
}

PyObject *scope_new(const struct scope_source *source, PyObject *common, PyObject **request_id)
{
    /* The threads of several replicas may share these: nothing lets go of the GIL in mid-use. */
    static struct remembered method, client, server;
    static struct buffer scratch;
    const struct wire_request *fixed = &source->fixed;
    PyObject *scope = PyDict_Copy(common), *state = PyDict_GetItem(common, names.state);
    struct bytes raw_path, query;

    url_split(source->target, &raw_path, &query);
    struct bytes path = url_decode(raw_path, &scratch);
    if (!scope || module_set_item(scope, names.method, string_for(&method, source->method)) ||
        module_set_item(scope, names.path,
                        PyUnicode_DecodeUTF8(path.data, (Py_ssize_t)path.size, "replace")) ||
        module_set_item(scope, names.raw_path, module_bytes(raw_path)) ||
        module_set_item(scope, names.query_string, module_bytes(query)) ||
        module_set_item(scope, names.headers, list_headers(source->headers, request_id)) ||
        module_set_item(
            scope, names.client,
            pair(string_for(&client, source->client), PyLong_FromLong(fixed->client_port))) ||
        module_set_item(
            scope, names.server,
            pair(string_for(&server, source->server), PyLong_FromLong(fixed->server_port))) ||
        PyDict_SetItem(scope, names.http_version,
                       fixed->minor_version ? names.version_1_1 : names.version_1_0) ||
        (state && module_set_item(scope, names.state, PyDict_Copy(state))))
        Py_CLEAR(scope);
    return scope;
}
