/* The fields of a server's answer. One that is missing or null is no error, since the server may be
 * of another version than the command. */
#pragma once

#include <jansson.h>

static inline const char *field_text(json_t *object, const char *key, const char *otherwise)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : otherwise;
}

static inline json_int_t field_integer(json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline double field_number(json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}
