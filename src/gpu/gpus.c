#include "gpu/gpus.h"

#include "base/alloc.h"
#include "gpu/clients.h"
#include "gpu/driver_helper.h"
#include "gpu/park_probe.h"
#include "gpu/sampler.h"

#include <stdlib.h>

static void advance(struct gpus *gpus)
{
    do {
        gpus->must_advance = false;
        park_probe_begin_if_due(gpus);
        clients_advance(gpus);
    } while (clients_call_one_back(gpus));
    sampler_schedule(gpus);
}

bool gpu_client_request_turn(struct gpu_client *client, gpu_done *done)
{
    park_probe_begin_if_due(client->gpus);
    return client_request_turn(client, done);
}

void gpus_init(struct gpus *gpus, struct processes *processes)
{
    *gpus = (struct gpus){.advance = advance};
    list_init(&gpus->clients);
    uv_timer_init(processes->channel.poll.loop, &gpus->timer);
    driver_init(&gpus->sampler, processes, DRIVER_SAMPLER);
    driver_init(&gpus->checkpointer, processes, DRIVER_CHECKPOINTER);
    driver_init(&gpus->probe.process, processes, DRIVER_PROBE);
    sampler_discover(gpus);
}

void gpus_fini(struct gpus *gpus)
{
    gpus->is_closed = true;
    LIST_EACH (client, &gpus->clients, struct gpu_client, link)
        client_forget(client);
    for (unsigned i = 0; i < gpus->count; i++) {
        json_decref(gpus->devices[i].report);
        free(gpus->devices[i].fault);
    }
    driver_fini(&gpus->sampler);
    driver_fini(&gpus->checkpointer);
    driver_fini(&gpus->probe.process);
    uv_close((uv_handle_t *)&gpus->timer, NULL);
    alloc_replace(&gpus->no_gpu_reason, NULL);
    alloc_replace(&gpus->no_parking_reason, NULL);
}
