/* Reads and checks the fields of a JSON object that came from an untrusted process.
 *
 * A bad field records an error and yields a harmless value, so a caller reads all that it needs and
 * checks `*error` once. Only the first error is kept. A missing field reads as null. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct fields {
    json_t *object;
    const char *owner; /* Starts each error: the name of an app or a target. */
    char **error;      /* `*error` is NULL until a field is bad. The caller frees the text. */
};

/* Returns a reader of another object, with the same owner and error. */
static inline struct fields fields_of(struct fields from, json_t *object)
{
    return (struct fields){object, from.owner, from.error};
}

static inline struct fields fields_at(struct fields from, const char *key)
{
    return fields_of(from, json_object_get(from.object, key));
}

static inline bool fields_has(struct fields from, const char *key)
{
    json_t *value = json_object_get(from.object, key);
    return value && !json_is_null(value);
}

static inline bool fields_bool(struct fields from, const char *key)
{
    return json_is_true(json_object_get(from.object, key));
}

/* Records an error, and takes `message`. */
void fields_fail(struct fields from, char *message);

/* Records the error "OWNER: KEY must be REQUIREMENT". */
void fields_reject(struct fields from, const char *key, const char *requirement_format, ...)
    __attribute__((format(printf, 3, 4)));

double fields_number(struct fields from, const char *key, double low, double high, double if_null);

/* Read or check a text field, which must be one non-empty line of at most `bytes_max` bytes. */
const char *fields_text(struct fields from, const char *key, size_t bytes_max);
const char *fields_text_or_null(struct fields from, const char *key, size_t bytes_max);
bool fields_is_line(const char *text, size_t bytes_max);

/* Returns an array whose length is in the range, or NULL. */
json_t *fields_list(struct fields from, const char *key, size_t low, size_t high);
json_t *fields_list_of_text(struct fields from, const char *key, size_t low, size_t high);

/* Returns the position of the field's word in `choices`, which is written as "mean|max|min". */
unsigned fields_choice(struct fields from, const char *key, const char *choices);

/* Returns the position of `word` in `choices`, or -1. `word` may be NULL. */
int fields_find_choice(const char *choices, const char *word);
