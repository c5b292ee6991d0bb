/* The driver helper: a process that calls NVIDIA's libraries for the core, and is killed if they
 * hang. It has one of two roles, so that a checkpoint which hangs does not stop the samples.
 *
 * It says "hello", loads its library, and says "ready". Then each order, {"op", "id", ...}, gets
 * one {"op": "answer", "id", ...}, which has an "error" if it failed. If "has_started" is
 * false, so will every order that this helper gets.
 *
 *   sampler   look          "can_park", "gpus": [{"number", "uuid", "name", "total", "exclusive"}],
 *                           and "left_out" if one has a flaw
 *             sample uuids  "gpus": [{"free", "busy", "knows_whose",
 *                                     "processes": [[pid, group, bytes, busy]]}
 *                                    or {"fault", "is_lost"}]
 *   parker    probe         "can_park"
 *             park pid      "can_park"; these two run side by side, and answer in any order
 *             wake pid      "can_park" */
#pragma once

#define DRIVER_HELPER_NAME "hotdesk-driver" /* As argv[1], with a role after it. */
#define DRIVER_SAMPLER "sampler"
#define DRIVER_PARKER "parker"

enum { DRIVER_ROW_PID, DRIVER_ROW_GROUP, DRIVER_ROW_BYTES, DRIVER_ROW_BUSY };

int driver_helper_main(const char *role);
