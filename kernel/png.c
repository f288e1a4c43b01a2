// Turns an 8-bit PNG's inflated rows into the opaque pixels of its crop.
//
// A filtered byte depends on its neighbours to the left and above, so a row cannot be vectorised along its length.
// Instead a strip of rows is sheared and transposed, and `unfilter_columns` advances all of them together.

#include "routines.h"

enum { GREY = 0, RGB = 2, PALETTE = 3, GREY_ALPHA = 4, RGB_ALPHA = 6 };

#define MAX_PIXEL_SIZE 4
#define MARGIN (STRIP * MAX_PIXEL_SIZE)  // The shear reaches this far to either side of a row.

typedef struct {
    uint8_t *rows;  // The first is the last row of the strip before, which is finished. Zeros lie left of each.
    size_t stride;
    uint8_t *columns;
    int length;  // It counts the sheared strip's columns.
} Strip;

static int pixel_size_of(int colour_type) {
    static const int sizes[] = {[GREY] = 1, [RGB] = 3, [PALETTE] = 1, [GREY_ALPHA] = 2, [RGB_ALPHA] = 4};
    return colour_type >= 0 && colour_type <= RGB_ALPHA ? sizes[colour_type] : 0;
}

static void unfilter_strip(const Routines *routines, Strip strip, int pixel_size, const uint8_t *filters) {
    routines->transpose(strip.rows, strip.stride - pixel_size, STRIP, strip.length, strip.columns, STRIP);
    routines->unfilter(strip.columns, strip.length, pixel_size, filters);
    routines->transpose(strip.columns, STRIP, strip.length, STRIP, strip.rows, strip.stride - pixel_size);
}

// Writes red, green, blue and alpha. False if a pixel lies outside the palette.
static bool expand_row(const PngSource *png, const uint8_t *restrict from, int count, uint8_t *restrict to) {
    if (png->colour_type == RGB_ALPHA) memcpy(to, from, 4 * (size_t)count);
    for (int x = 0; png->colour_type == GREY_ALPHA && x < count; x++) {
        to[4 * x] = to[4 * x + 1] = to[4 * x + 2] = from[2 * x];
        to[4 * x + 3] = from[2 * x + 1];
    }
    for (int x = 0; png->colour_type == PALETTE && x < count; x++) {
        if (from[x] >= png->colours) return false;
        memcpy(to + 4 * x, png->palette + 4 * from[x], 4);
    }
    return true;
}

static uint8_t mix(uint8_t colour, uint8_t behind, uint8_t alpha) {
    uint16_t sum = (uint16_t)(colour * alpha + behind * (255 - alpha) + 128);
    return (uint8_t)((uint16_t)(sum + (sum >> 8)) >> 8);  // This divides by 255.
}

static void blend_row(uint8_t *restrict pixels, int count, const uint8_t *restrict background) {
    uint8_t least_alpha = 255;
    for (int x = 0; x < count; x++) least_alpha &= pixels[4 * x + 3];
    if (least_alpha == 255) return;
    for (uint8_t *pixel = pixels; pixel < pixels + 4 * count; pixel += 4)
        for (int channel = 0; channel < 3; channel++)
            pixel[channel] = mix(pixel[channel], background[channel], pixel[3]);
}

// The background is sRGB, so a profile has to be applied before the blend.
static bool finish_row(const Job *job, const uint8_t *from, int count, int step, uint8_t *to) {
    if (step < 4) memcpy(to, from, (size_t)count * step);
    else if (!expand_row(&job->source.png, from, count, to)) return false;
    if (job->profile.shares && step > 1) apply_profile(job->profile, to, to + 1, to + 2, (size_t)step, count);
    if (step == 4) blend_row(to, count, job->source.png.background);
    return true;
}

bool decode_png(Workspace *workspace, const Job *job, Decoded *decoded) {
    const PngSource *png = &job->source.png;
    int pixel_size = pixel_size_of(png->colour_type);
    if (!pixel_size || !box_fits(job->box, png->height, png->width)) return false;
    size_t row_size = 1 + (size_t)png->width * pixel_size;
    if (png->size != (uint64_t)png->height * row_size) return false;
    for (int y = 0; y < png->height; y++)
        if (png->rows[y * row_size] > FILTER_PAETH) return false;

    Extent rows = pixels_under(job->box.top, job->box.height, png->height);
    Extent columns = pixels_under(job->box.left, job->box.width, png->width);
    int step = png->colour_type == GREY || png->colour_type == RGB ? pixel_size : 4;
    size_t stride = round_up((size_t)columns.count * step, STRIP);
    // No pixel depends on those below it or to its right.
    int end_row = rows.first + rows.count;
    size_t needed = (size_t)(columns.first + columns.count) * pixel_size;
    Strip strip = {.length = (int)round_up(needed + MARGIN, STRIP)};
    strip.stride = MARGIN + (size_t)strip.length;
    size_t strip_size = STRIP * strip.stride, zeros = (2 * MAX_PIXEL_SIZE + 1) * STRIP;
    uint8_t *memory = reserve(workspace, ROWS, strip_size + zeros + (size_t)strip.length * STRIP);
    uint8_t *pixels = reserve(workspace, PLANES, (uint64_t)rows.count * stride);
    if (!memory || !pixels) return false;
    memset(memory, 0, strip_size + zeros);
    strip.rows = memory + MARGIN;
    strip.columns = memory + strip_size + zeros;

    for (int top = 0; top < end_row; top += STRIP - 1) {
        uint8_t filters[STRIP] = {FILTER_NONE};
        int count = smaller(STRIP - 1, end_row - top);
        memcpy(strip.rows, strip.rows + (STRIP - 1) * strip.stride, needed);
        for (int n = 0; n < count; n++) {
            const uint8_t *row = png->rows + (top + n) * row_size;
            filters[1 + n] = row[0];
            memcpy(strip.rows + (1 + n) * strip.stride, row + 1, needed);
        }
        unfilter_strip(workspace->routines, strip, pixel_size, filters);
        for (int y = larger(top, rows.first); y < top + count; y++) {
            const uint8_t *from = strip.rows + (1 + y - top) * strip.stride + columns.first * pixel_size;
            if (!finish_row(job, from, columns.count, step, pixels + (y - rows.first) * stride)) return false;
        }
    }
    *decoded = (Decoded){{{pixels}, step == 1 ? 1 : 3, step, stride}, rows, columns, job->profile};
    if (step > 1) decoded->profile = (Profile){NULL, NULL};
    return true;
}
