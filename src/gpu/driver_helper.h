/* The driver helper: a process that calls NVIDIA's libraries for the core, and is killed if they
 * hang. It has one role, so that a checkpoint which hangs does not stop the samples.
 *
 * It says "hello", loads its library, and says "ready". Then each order, {"op", "id", ...}, gets
 * one {"op": "answer", "id", ...}, which has an "error" if it failed. If "is_unfit" is true, so
 * will every order that this helper gets.
 *
 *   sampler   look          "has_checkpoints", "left_out" if a GPU has a flaw, and "gpus":
 *                           [{"index", "number", "uuid", "name", "total", "exclusive", "unified"}]
 *             sample uuids  "gpus": [{"free", "busy", "knows_whose",
 *                                     "processes": [[pid, group, bytes, busy]]}
 *                                    or {"fault", "is_lost"}]
 *   checkpointer    start         Nothing more.
 *             park pid      "is_busy", "has_no_context", "is_intact". With "seek_children", it
 *                           first asks whether the process has any that use CUDA, and then fails.
 *             wake pid      Parks and wakes run side by side, and answer in any order.
 *   subject   hold uuid     "pid", once it has a context on that GPU. See park_probe.h. */
#pragma once

#define DRIVER_HELPER_NAME "hotdesk-driver" /* As argv[1], with a role after it. */
#define DRIVER_SAMPLER "sampler"
#define DRIVER_CHECKPOINTER "checkpointer"
#define DRIVER_PROBE "subject"

#define DRIVER_HAS_CHILDREN "a process that it started holds GPU memory"

enum { DRIVER_ROW_PID, DRIVER_ROW_GROUP, DRIVER_ROW_BYTES, DRIVER_ROW_BUSY };

int driver_helper_main(const char *role);
