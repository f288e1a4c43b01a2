// The second stage: crops, resizes, turns and flips each plane, with Pillow's antialiasing filters.
//
// Blending rows vectorises for any filter, and blending along a row does not. So a strip of output rows is blended,
// transposed, blended again and transposed back. The rest comes free: a flip reverses the taps, a turn leaves out the
// second transpose, and the first one parts interleaved channels.

#include <math.h>

#include "routines.h"

// One axis of a resize. `start` and `length` are in pixels, whether or not the samples are halved.
typedef struct {
    double start, length;
    Extent samples;
    int outputs;
    bool reversed, bicubic;
} Axis;

static double filter(double distance, bool bicubic) {
    double x = fabs(distance);
    if (!bicubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

static double widening(const Axis *axis) { return axis->length > axis->outputs ? axis->length / axis->outputs : 1; }
static double reach(const Axis *axis) { return widening(axis) * (axis->bicubic ? 2 : 1); }
static int most_taps(const Axis *axis) { return (int)(2 * reach(axis)) + 4; }

// The pixels that an output draws on. They stay inside the box, so the result is that of cropping first.
ALWAYS_INLINE Extent window_of(Extent box, double centre, double radius) {
    int first = larger(box.first, smaller((int)(centre - radius + 0.5), box.first + box.count - 1));
    int end = smaller((int)(centre + radius + 0.499999), box.first + box.count);
    return (Extent){first, larger(1, end - first), false};
}

// The samples that some pixels are made from. A halved plane's pixel also takes from the next nearest sample.
ALWAYS_INLINE Extent samples_under(Extent samples, Extent pixels) {
    if (!samples.halved) return (Extent){pixels.first - samples.first, pixels.count, false};
    int low = larger(0, (pixels.first - 1) / 2 - samples.first);
    int high = smaller((pixels.first + pixels.count) / 2 - samples.first, samples.count - 1);
    return (Extent){low, high - low + 1, true};
}

// Adds each pixel's weight to its samples, which count from `first`, and returns the total. libjpeg enlarges a halved
// plane with 3/4 of the nearest sample and 1/4 of the next nearest, and here that is folded into the resize.
ALWAYS_INLINE double weigh(const Axis *axis, Extent window, double centre, double narrowing, int first,
                           double *shares) {
    Extent samples = axis->samples;
    double total = 0;
    for (int pixel = window.first; pixel < window.first + window.count; pixel++) {
        double weight = window.count == 1 ? 1 : filter((pixel + 0.5 - centre) * narrowing, axis->bicubic);
        total += weight;
        if (samples.halved) {
            int nearest = pixel / 2 - samples.first;
            shares[nearest - first] += 0.75 * weight;
            shares[larger(0, smaller(nearest + pixel % 2 * 2 - 1, samples.count - 1)) - first] += 0.25 * weight;
        } else {
            shares[pixel - samples.first - first] = weight;
        }
    }
    return total;
}

static size_t taps_size(const Axis *axis) {
    size_t most = (size_t)most_taps(axis), outputs = (size_t)axis->outputs;
    return round_up(most * sizeof(double) + outputs * sizeof(int32_t) + (outputs * most + 1) * sizeof(int16_t), 8);
}

// `memory` has taps_size(axis) bytes. The taps count from the start of `used`, the samples that they read.
static Taps make_taps(const Axis *axis, void *memory, Extent *used) {
    double *shares = memory, step = axis->length / axis->outputs, radius = reach(axis), narrowing = 1 / widening(axis);
    int32_t *firsts = (int32_t *)(shares + most_taps(axis));
    int16_t *weights = (int16_t *)(firsts + axis->outputs);
    Extent box = pixels_under(axis->start, axis->length, MAX_SIDE);
    *used = samples_under(axis->samples, box);
    int count = 1;
    for (int n = 0; n < axis->outputs; n++) {
        Extent window = window_of(box, axis->start + (n + 0.5) * step, radius);
        count = larger(count, samples_under(axis->samples, window).count);
    }
    memset(shares, 0, (size_t)count * sizeof *shares);
    for (int n = 0; n < axis->outputs; n++) {
        double centre = axis->start + (n + 0.5) * step, sum = 0;
        Extent window = window_of(box, centre, radius);
        int first = smaller(samples_under(axis->samples, window).first, used->first + used->count - count);
        int output = axis->reversed ? axis->outputs - 1 - n : n, given = 0;
        double scale = (1 << WEIGHT_BITS) / weigh(axis, window, centre, narrowing, first, shares);
        firsts[output] = first - used->first;
        // Rounding the running sum, and not each weight, keeps the total exact.
        for (int tap = 0; tap < count; tap++) {
            sum += shares[tap];
            shares[tap] = 0;
            int rounded = (int)(sum * scale + 0.5 + (1 << WEIGHT_BITS)) - (1 << WEIGHT_BITS);
            weights[(size_t)output * count + tap] = (int16_t)(rounded - given);
            given = rounded;
        }
    }
    weights[(size_t)axis->outputs * count] = 0;
    return (Taps){firsts, weights, count, axis->outputs};
}

static bool stays(const Axis *axis) {
    return !axis->samples.halved && !axis->reversed && axis->length == axis->outputs &&
           axis->start == floor(axis->start);
}

// What the planes of one shape share.
typedef struct {
    Taps down, across;
    Extent rows, columns;
    bool transpose;
} Filters;

static bool make_filters(Workspace *workspace, const Axis *down, const Axis *across, Filters *filters) {
    uint8_t *memory = reserve(workspace, TAPS, (uint64_t)taps_size(down) + taps_size(across));
    if (!memory) return false;
    filters->down = make_taps(down, memory, &filters->rows);
    filters->across = make_taps(across, memory + taps_size(down), &filters->columns);
    return true;
}

// Channel n goes to `to + n * plane_size`, whose sides are padded to multiples of STRIP.
static bool resize_plane(Workspace *workspace, const Plane *plane, const Filters *filters, uint8_t *to,
                            size_t stride, size_t plane_size) {
    const Routines *routines = workspace->routines;
    int width = filters->columns.count * plane->step, padded = (int)round_up((size_t)width, STRIP);
    int outputs = (int)round_up((size_t)filters->across.outputs, STRIP);
    size_t strip_stride = (size_t)padded | STRIP;  // Rows a power of two apart would evict each other from the cache.
    uint8_t *strip = reserve(workspace, STRIPS, STRIP * (strip_stride + padded + outputs));
    if (!strip) return false;
    uint8_t *columns = strip + STRIP * strip_stride, *blended = columns + STRIP * padded;
    const uint8_t *from = plane->data + filters->rows.first * plane->stride + filters->columns.first * plane->step;
    for (int top = 0; top < filters->down.outputs; top += STRIP) {
        Taps down = filters->down;
        down = (Taps){down.firsts + top, down.weights + (size_t)top * down.count, down.count,
                      smaller(STRIP, down.outputs - top)};
        routines->blend_rows(from, plane->stride, width, down, strip, strip_stride);
        routines->transpose(strip, strip_stride, STRIP, padded, columns, STRIP);
        for (int channel = 0; channel < plane->channels; channel++) {
            const uint8_t *first = columns + channel * STRIP;
            uint8_t *result = to + channel * plane_size;
            size_t next = (size_t)plane->step * STRIP;
            if (filters->transpose) {
                routines->blend_rows(first, next, STRIP, filters->across, result + top, stride);
            } else {
                routines->blend_rows(first, next, STRIP, filters->across, blended, STRIP);
                routines->transpose(blended, STRIP, outputs, STRIP, result + top * stride, stride);
            }
        }
    }
    return true;
}

bool resize_picture(Workspace *workspace, const Job *job, const Decoded *decoded, Resized *resized) {
    int height = job->target.height, width = job->target.width;
    if (height < 1 || width < 1 || height > MAX_SIDE || width > MAX_SIDE) return false;
    size_t stride = round_up((size_t)width, STRIP) | STRIP, plane_size = stride * round_up((size_t)height, STRIP);
    uint8_t *memory = reserve(workspace, RESIZED, 3 * (uint64_t)plane_size);
    if (!memory) return false;
    Box box = job->box;
    Filters filters = {.transpose = job->transpose};
    resized->channels = 0;
    for (int n = 0; n < decoded->plane_count; n++) {
        const Plane *plane = &decoded->planes[n];
        Axis down = {box.top, box.height, plane->rows, job->transpose ? width : height, job->reverse_rows, job->bicubic};
        Axis across = {box.left, box.width, plane->columns, job->transpose ? height : width, job->reverse_columns,
                       job->bicubic};
        if (plane->step == 1 && !job->transpose && stays(&down) && stays(&across)) {
            size_t top = (size_t)box.top - plane->rows.first, left = (size_t)box.left - plane->columns.first;
            resized->planes[n] = plane->data + top * plane->stride + left;
            resized->strides[resized->channels++] = plane->stride;
            continue;
        }
        // A JPEG's colour planes are always alike, and are like its brightness unless they are halved.
        bool is_new = n == 0 || (n == 1 && (plane->rows.halved || plane->columns.halved));
        if (is_new && !make_filters(workspace, &down, &across, &filters)) return false;
        uint8_t *to = memory + resized->channels * plane_size;
        if (!resize_plane(workspace, plane, &filters, to, stride, plane_size)) return false;
        for (int channel = 0; channel < plane->channels; channel++) {
            resized->planes[resized->channels] = to + channel * plane_size;
            resized->strides[resized->channels++] = stride;
        }
    }
    return true;
}
