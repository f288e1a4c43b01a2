// The last stage: resized planes -> sRGB in the target's number type.

#include "routines.h"

void apply_profile(Profile profile, uint8_t *red, uint8_t *green, uint8_t *blue, size_t step, int count) {
    for (size_t x = 0; x < count * step; x += step) {
        uint64_t light = profile.shares[red[x]] + profile.shares[256 + green[x]] + profile.shares[512 + blue[x]];
        red[x] = profile.levels[light & 0xFFFF];
        green[x] = profile.levels[light >> 16 & 0xFFFF];
        blue[x] = profile.levels[light >> 32 & 0xFFFF];
    }
}

// A mask that is painted in red counts in full.
static void keep_brightest(uint8_t *restrict red, const uint8_t *green, const uint8_t *blue, int count) {
    for (int x = 0; x < count; x++) red[x] = (uint8_t)larger(red[x], larger(green[x], blue[x]));
}

ALWAYS_INLINE void look_up(const uint8_t *levels, int count, const uint8_t *values, size_t size, uint8_t *restrict to) {
    for (int x = 0; x < count; x++) memcpy(to + x * size, values + levels[x] * size, size);
}

static void write_row(const Target *target, int channel, const uint8_t *levels, uint8_t *to) {
    const uint8_t *values = (const uint8_t *)target->values + channel * 256 * target->item_size;
    if (target->item_size == 4) look_up(levels, target->width, values, 4, to);
    else if (target->item_size == 2) look_up(levels, target->width, values, 2, to);
    else memcpy(to, levels, (size_t)target->width);
}

bool write_picture(Workspace *workspace, const Job *job, Profile profile, const Pixels *resized) {
    const Target *target = &job->target;
    size_t width = (size_t)target->width, row_size = width * target->item_size, plane_size = row_size * target->height;
    uint8_t *spare = reserve(workspace, ROWS, 3 * width), *row = target->data;
    if (!spare) return false;
    for (int y = 0; y < target->height; y++, row += row_size) {
        const uint8_t *levels[3];
        for (int n = 0; n < 3; n++) levels[n] = resized->planes[n < resized->channels ? n : 0] + y * resized->stride;
        if (profile.shares || target->channels == 1) {
            for (int n = 0; n < 3; n++) levels[n] = memcpy(spare + n * width, levels[n], width);
            if (profile.shares) apply_profile(profile, spare, spare + width, spare + 2 * width, 1, target->width);
            if (target->channels == 1) keep_brightest(spare, spare + width, spare + 2 * width, target->width);
        }
        for (int n = 0; n < target->channels; n++) write_row(target, n, levels[n], row + n * plane_size);
    }
    return true;
}
