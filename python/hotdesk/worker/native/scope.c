#include "module.h"

#include "base/url.h"

/* Caches the last string, since methods and addresses rarely differ between requests. */
struct cached_string {
    char text[48];
    size_t size;
    PyObject *string;
};

static PyObject *string_for(struct cached_string *last, struct bytes text)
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

/* Returns a tuple. Takes both items, either of which may be NULL. */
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
        else if (!pairs.size) /* X-Request-ID is the last header. */
            *request_id = Py_NewRef(PyTuple_GetItem(header, 1));
        Py_XDECREF(header);
    }
    return headers;
}

PyObject *scope_new(const struct worker_incoming *incoming, PyObject *common,
                    struct request *request)
{
    /* All consumers' threads can share these caches, since nothing here releases the GIL. */
    static struct cached_string method, client, server, version;
    static struct buffer scratch;
    const struct wire_request *fixed = &incoming->fixed;
    PyObject *scope = PyDict_Copy(common), *state = PyDict_GetItem(common, names.state);
    struct bytes raw_path, query;

    request->headers = list_headers(incoming->headers, &request->request_id);
    url_split(incoming->target, &raw_path, &query);
    struct bytes path = url_decode(raw_path, &scratch);
    if (!scope || !request->headers ||
        module_set_item(scope, names.method, string_for(&method, incoming->method)) ||
        module_set_item(scope, names.path,
                        PyUnicode_DecodeUTF8(path.data, (Py_ssize_t)path.size, "replace")) ||
        module_set_item(scope, names.raw_path, module_bytes(raw_path)) ||
        module_set_item(scope, names.query_string, module_bytes(query)) ||
        PyDict_SetItem(scope, names.headers, request->headers) ||
        module_set_item(
            scope, names.client,
            pair(string_for(&client, incoming->client), PyLong_FromLong(fixed->client_port))) ||
        module_set_item(
            scope, names.server,
            pair(string_for(&server, incoming->server), PyLong_FromLong(fixed->server_port))) ||
        module_set_item(scope, names.http_version,
                        string_for(&version, fixed->version > 10 ? BYTES("1.1") : BYTES("1.0"))) ||
        (state && module_set_item(scope, names.state, PyDict_Copy(state))))
        Py_CLEAR(scope);
    return scope;
}
