/* An intrusive, circular, doubly linked list. A head and a link are the same type.
 *
 * Both need list_init(). A link that is in no list points at itself, so removing twice is safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next, *previous;
};

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The first item, or NULL if the list is empty. */
#define LIST_FIRST(head, type, member)                                                             \
    (list_empty(head) ? NULL : CONTAINER_OF((head)->next, type, member))

/* Declares `item` for each element. The body may remove or free that element, but no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a type and a name cannot be parenthesised. */
#define LIST_EACH(item, head, type, member)                                                        \
    for (type *item = list_item_((head), (head)->next, offsetof(type, member)), *item##_next;      \
         item && (item##_next = list_item_((head), item->member.next, offsetof(type, member)), 1); \
         item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void *list_item_(const struct list *head, struct list *link, size_t offset)
{
    return link == head ? NULL : (char *)link - offset;
}

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_insert_before(struct list *position, struct list *link)
{
    link->next = position;
    link->previous = position->previous;
    position->previous->next = link;
    position->previous = link;
}

static inline void list_append(struct list *head, struct list *link)
{
    list_insert_before(head, link);
}

/* Appends `link` unless it is in a list already, as for a list of pending work. */
static inline void list_append_once(struct list *head, struct list *link)
{
    if (list_empty(link))
        list_append(head, link);
}

static inline void list_remove(struct list *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}
