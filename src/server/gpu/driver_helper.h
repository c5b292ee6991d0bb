/* The driver helper: a process that calls NVIDIA's libraries for the core, and is killed if they
 * hang. It has one of two roles, so that a checkpoint which hangs does not stop the samples.
 *
 * It says "hello", loads its library, and says "ready". Then each order, {"op", "id", ...}, gets
 * one {"op": "answer", "id", ...}, which has an "error" if it failed.
 *
 *   sampler   look          "can_park", "gpus": [{"number", "uuid", "name", "total", "exclusive"}]
 *             sample uuids  "gpus": [{"free", "busy", "knows_whose",
 *                                     "processes": [[pid, group, bytes, busy]]}]
 *   parker    probe         "can_park"
 *             park pid      "can_park"; these two run side by side, and answer in any order
 *             wake pid      "can_park" */
#pragma once

#define DRIVER_HELPER_NAME "hotdesk-driver" /* As argv[1], with a role after it. */
#define DRIVER_SAMPLER "sampler"
#define DRIVER_PARKER "parker"

int driver_helper_main(const char *role);
