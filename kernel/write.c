// The last stage: resized planes -> sRGB in the target's number type. Colour is converted here, where pixels are few.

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

static void write_row(const Target *target, const uint8_t *levels, uint8_t *to) {
    if (target->item_size == 4) look_up(levels, target->width, target->values, 4, to);
    else if (target->item_size == 2) look_up(levels, target->width, target->values, 2, to);
    else if (levels != to) memcpy(to, levels, (size_t)target->width);
}

bool write_picture(Workspace *workspace, const Job *job, const Decoded *decoded, const Resized *resized) {
    const Target *target = &job->target;
    size_t width = (size_t)target->width, row_size = width * target->item_size, plane_size = row_size * target->height;
    uint8_t *spare = reserve(workspace, ROWS, 3 * width), *row = target->data;
    if (!spare) return false;
    bool is_direct = target->item_size == 1 && target->channels == 3;
    for (int y = 0; y < target->height; y++, row += row_size) {
        const uint8_t *from[3];
        uint8_t *rgb[3];
        for (int channel = 0; channel < 3; channel++) {
            int plane = channel < resized->channels ? channel : 0;
            from[channel] = resized->planes[plane] + y * resized->strides[plane];
            rgb[channel] = is_direct ? row + channel * plane_size : spare + channel * width;
            if (!decoded->is_ycc) memcpy(rgb[channel], from[channel], width);
        }
        if (decoded->is_ycc) workspace->routines->ycc_to_rgb(from, rgb, target->width);
        if (decoded->profile.shares) apply_profile(decoded->profile, rgb[0], rgb[1], rgb[2], 1, target->width);
        if (target->channels == 1) keep_brightest(rgb[0], rgb[1], rgb[2], target->width);
        for (int channel = 0; channel < target->channels; channel++)
            write_row(target, rgb[channel], row + channel * plane_size);
    }
    return true;
}
