#include "policy/planner/threads.h"

void threads_share(struct threads_need *needs, size_t count, double cores)
{
    double left = cores, sharers = 0;

    for (size_t i = 0; i < count; i++) {
        double replicas = needs[i].replicas ? needs[i].replicas : 1;
        if (needs[i].cpus < 0)
            sharers += replicas;
        else
            left -= needs[i].cpus * replicas;
    }
    for (size_t i = 0; i < count; i++) {
        double most = cores / (needs[i].replicas ? needs[i].replicas : 1);
        double wanted = needs[i].cpus < 0 ? left / sharers : needs[i].cpus;
        double granted = wanted < most ? wanted : most;
        needs[i].threads = granted < 1 ? 1 : (uint32_t)granted;
    }
}
