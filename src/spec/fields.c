#include "spec/fields.h"

#include "base/alloc.h"
#include "base/bytes.h"

#include <stdlib.h>

void fields_fail(struct fields from, char *message)
{
    if (*from.error)
        free(message);
    else
        *from.error = message;
}

void fields_reject(struct fields from, const char *key, const char *requirement_format, ...)
{
    va_list arguments;
    va_start(arguments, requirement_format);
    char *requirement = alloc_vformat(requirement_format, arguments);
    va_end(arguments);
    fields_fail(from, alloc_format("%s: %s must be %s", from.owner, key, requirement));
    free(requirement);
}

double fields_number(struct fields from, const char *key, double low, double high, double if_null)
{
    json_t *value = json_object_get(from.object, key);
    double number = json_number_value(value);

    if (json_is_number(value) && number >= low && number <= high)
        return number;
    if (fields_has(from, key))
        fields_reject(from, key, "a number from %g to %g", low, high);
    return if_null;
}

bool fields_is_line(const char *text, size_t bytes_max)
{
    for (const char *c = text; c && *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            return false;
    return text && *text && strlen(text) <= bytes_max;
}

const char *fields_text(struct fields from, const char *key, size_t bytes_max)
{
    const char *text = json_string_value(json_object_get(from.object, key));

    if (fields_is_line(text, bytes_max))
        return text;
    fields_reject(from, key, "one line of text, of 1 to %zu bytes", bytes_max);
    return "";
}

const char *fields_text_or_null(struct fields from, const char *key, size_t bytes_max)
{
    return fields_has(from, key) ? fields_text(from, key, bytes_max) : NULL;
}

json_t *fields_list(struct fields from, const char *key, size_t low, size_t high)
{
    json_t *list = json_object_get(from.object, key);

    if (json_is_array(list) && json_array_size(list) >= low && json_array_size(list) <= high)
        return list;
    if (low || fields_has(from, key))
        fields_reject(from, key, "a list of %zu to %zu", low, high);
    return NULL;
}

json_t *fields_list_of_text(struct fields from, const char *key, size_t low, size_t high)
{
    json_t *list = fields_list(from, key, low, high);

    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_array_get(list, i)))
            fields_reject(from, key, "a list of text");
    return list;
}

int fields_find_choice(const char *choices, const char *word)
{
    struct bytes rest = bytes_from(choices);

    for (int position = 0; word && rest.size; position++) {
        struct bytes choice = bytes_before(rest, '|');
        if (bytes_equal(choice, bytes_from(word)))
            return position;
        rest = bytes_after(rest, choice.size + 1);
    }
    return -1;
}

unsigned fields_choice(struct fields from, const char *key, const char *choices)
{
    int position = fields_find_choice(choices, json_string_value(fields_at(from, key).object));

    if (position < 0)
        fields_reject(from, key, "one of %s", choices);
    return position < 0 ? 0 : (unsigned)position;
}
