#include "policy/planner/peak.h"

#include "base/units.h"

enum { NEAR_PARTS = 8 };

static bool reaches(uint64_t bytes, uint64_t level_bytes)
{
    return bytes >= level_bytes - level_bytes / NEAR_PARTS;
}

uint64_t peak_record(struct peak *peak, uint64_t bytes, uint64_t now, struct peak_window memory)
{
    struct peak_level *level = &peak->level;
    const struct peak_level *forgotten = &peak->forgotten;
    uint64_t span = units_min(units_max(level->last - level->first, memory.least), memory.most);

    peak->since_bytes = units_max(peak->since_bytes, bytes);
    if (reaches(bytes, level->bytes)) {
        if (!reaches(level->bytes, bytes)) {
            bool is_back = forgotten->bytes && now - forgotten->last <= memory.most &&
                           reaches(bytes, forgotten->bytes) && reaches(forgotten->bytes, bytes);
            level->first = is_back ? forgotten->first : now;
        }
        level->bytes = units_max(level->bytes, bytes);
        level->last = now;
        peak->since_bytes = 0;
    } else if (now - level->last >= span) {
        peak->forgotten = *level;
        *level = (struct peak_level){peak->since_bytes, now, now};
        peak->since_bytes = 0;
    }
    return level->bytes;
}
