/* Mutates JSON as a tree. A change of bytes would seldom get past jansson, which is not ours. */
#include "base/units.h"
#include "fuzz.h"

#include <stdlib.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t size_max);

__attribute__((weak)) bool fuzz_wants_json;

enum { PLACES_MAX = 1024, TEXT_BYTES_MAX = 1100 };

/* Where a value is: under `key` in an object, or else at `index` in an array. */
struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
};

struct places {
    struct place all[PLACES_MAX];
    size_t count;
};

static size_t below(unsigned *seed, size_t limit)
{
    return (size_t)rand_r(seed) % limit;
}

static void find_places(struct places *places, struct place place)
{
    const char *key;
    json_t *value;
    size_t index;

    if (place.parent && places->count < PLACES_MAX)
        places->all[places->count++] = place;
    json_object_foreach (place.value, key, value)
        find_places(places, (struct place){place.value, value, key});
    json_array_foreach (place.value, index, value)
        find_places(places, (struct place){place.value, value, NULL, index});
}

static json_t *invent(unsigned *seed)
{
    static const char *const values[] = {
        "null", "true",  "false",  "[]",    "{}",         "\"\"",         "\"/\"",
        "0",    "1",     "2",      "3",     "-1",         "0.5",          "1e-9",
        "64",   "1023",  "1025",   "65536", "4294967295", "4294967296",   "9223372036854775807",
        "1e12", "1e308", "-1e308", "[[]]",  "\"a\\nb\"",  "\"\\\"\\\\\"", "1.0000000000000002",
    };
    return json_loads(values[below(seed, COUNT_OF(values))], JSON_DECODE_ANY, NULL);
}

/* Returns NULL if the result is not UTF-8. */
static json_t *mutate_text(const char *text)
{
    char copy[TEXT_BYTES_MAX];
    size_t size = strnlen(text, sizeof copy);

    memcpy(copy, text, size);
    return json_stringn(copy, LLVMFuzzerMutate((uint8_t *)copy, size, sizeof copy));
}

/* Takes `value`. */
static void put(struct place place, json_t *value)
{
    if (place.key)
        json_object_set_new(place.parent, place.key, value);
    else
        json_array_set_new(place.parent, place.index, value);
}

static void repeat(struct place place)
{
    json_t *copy = json_deep_copy(place.value), *key = place.key ? mutate_text(place.key) : NULL;

    if (place.key)
        json_object_set_new(place.parent, json_string_value(key), copy);
    else
        json_array_insert_new(place.parent, place.index, copy);
    json_decref(key);
}

static void mutate_tree(json_t *root, unsigned *seed)
{
    static struct places places;

    places.count = 0;
    find_places(&places, (struct place){.value = root});
    if (!places.count)
        return;

    struct place place = places.all[below(seed, places.count)];
    size_t choice = below(seed, 8);
    if (choice == 0 && place.key)
        json_object_del(place.parent, place.key);
    else if (choice == 0)
        json_array_remove(place.parent, place.index);
    else if (choice == 1)
        repeat(place);
    else if (choice == 2)
        put(place, json_deep_copy(places.all[below(seed, places.count)].value));
    else if (choice < 6 && json_is_string(place.value))
        put(place, mutate_text(json_string_value(place.value)));
    else
        put(place, invent(seed));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t size_max, unsigned seed)
{
    json_t *root = fuzz_wants_json ? json_loadb((const char *)data, size, 0, NULL) : NULL;

    if (!root)
        return LLVMFuzzerMutate(data, size, size_max);
    mutate_tree(root, &seed);
    char *text = json_dumps(root, JSON_COMPACT);
    struct bytes mutated = bytes_from(text ? text : "[]");
    if (mutated.size <= size_max) {
        size = mutated.size;
        memcpy(data, mutated.data, size);
    }
    free(text);
    json_decref(root);
    return size;
}
