// The first stage: any source -> pixels that cover its box.

#include <math.h>

#include "kernel.h"

#define ROUNDING_ERROR 1e-3

static bool span_fits(double start, double length, int size) {
    // Each comparison is false for a NaN.
    return size >= 1 && size <= MAX_SIDE && length > 0 && start >= -ROUNDING_ERROR &&
           start + length <= size + ROUNDING_ERROR;
}

bool box_fits(Box box, int height, int width) {
    return span_fits(box.top, box.height, height) && span_fits(box.left, box.width, width);
}

Extent pixels_under(double start, double length, int size) {
    int first = larger(0, smaller((int)floor(start + ROUNDING_ERROR), size - 1));
    int end = smaller((int)ceil(start + length - ROUNDING_ERROR), size);
    return (Extent){first, larger(1, end - first)};
}

static bool view_pixels(const Job *job, Decoded *decoded) {
    const PixelSource *pixels = &job->source.pixels;
    if (!box_fits(job->box, pixels->height, pixels->width)) return false;
    Extent rows = pixels_under(job->box.top, job->box.height, pixels->height);
    Extent columns = pixels_under(job->box.left, job->box.width, pixels->width);
    size_t stride = (size_t)pixels->width * pixels->step;
    const uint8_t *corner = pixels->data + rows.first * stride + columns.first * pixels->step;
    *decoded = (Decoded){{{corner}, 3, pixels->step, stride}, rows, columns, job->profile};
    return true;
}

bool decode_picture(Workspace *workspace, const Job *job, Decoded *decoded) {
    *decoded = (Decoded){.profile = job->profile};
    switch (job->kind) {
    case JPEG:
        return decode_jpeg(workspace, job, decoded);
    case PNG:
        return decode_png(workspace, job, decoded);
    default:
        return view_pixels(job, decoded);
    }
}
