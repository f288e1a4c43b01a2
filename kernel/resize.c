// The second stage: crops, resizes, turns and flips each plane, with Pillow's antialiasing filters.
//
// Blending rows vectorises for any filter, and blending along a row does not. So a strip of output rows is blended,
// transposed, blended again and transposed back. The rest comes free: a flip reverses the taps, a turn leaves out the
// second transpose, and the first one parts interleaved channels.

#include <math.h>

#include "routines.h"

// One axis of a resize.
typedef struct {
    double start, length;
    Extent pixels;  // These lie under the box. No others are read, so the result is that of cropping first.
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
static int tap_count(const Axis *axis) { return smaller((int)ceil(2 * reach(axis)), axis->pixels.count); }

static size_t taps_size(const Axis *axis) {
    size_t count = (size_t)tap_count(axis), outputs = (size_t)axis->outputs;
    return round_up(count * sizeof(double) + outputs * sizeof(int32_t) + (outputs * count + 1) * sizeof(int16_t), 8);
}

// `memory` has taps_size(axis) bytes. The taps count from the first of the axis's pixels.
static Taps make_taps(const Axis *axis, void *memory) {
    int count = tap_count(axis), one = 1 << WEIGHT_BITS;
    double *sums = memory, step = axis->length / axis->outputs, radius = reach(axis), narrowing = 1 / widening(axis);
    int32_t *firsts = (int32_t *)(sums + count);
    int16_t *weights = (int16_t *)(firsts + axis->outputs);
    for (int n = 0; n < axis->outputs; n++) {
        double centre = axis->start - axis->pixels.first + (n + 0.5) * step, total = 0;
        int first = larger(0, smaller((int)(centre - radius + 0.5), axis->pixels.count - count));
        int output = axis->reversed ? axis->outputs - 1 - n : n, given = 0;
        firsts[output] = first;
        for (int tap = 0; tap < count; tap++)
            sums[tap] = total += filter((first + tap + 0.5 - centre) * narrowing, axis->bicubic);
        // Rounding the running sum, and not each weight, keeps the total exact.
        double scale = one / total;
        for (int tap = 0; tap < count; tap++) {
            int rounded = (int)(sums[tap] * scale + 0.5 + one) - one;
            weights[(size_t)output * count + tap] = (int16_t)(rounded - given);
            given = rounded;
        }
    }
    weights[(size_t)axis->outputs * count] = 0;
    return (Taps){firsts, weights, count, axis->outputs};
}

static bool stays(const Axis *axis) {
    return !axis->reversed && axis->length == axis->outputs && axis->start == axis->pixels.first;
}

typedef struct {
    const Routines *routines;
    Taps down, across;
    bool transpose;
    int width;                           // It counts the bytes of an input row.
    uint8_t *strip, *columns, *blended;  // These hold a strip after each of the first three steps.
    size_t strip_stride;
    size_t stride, plane_size;  // They are the result's, whose sides are padded to multiples of STRIP.
} Resizer;

// Resizes one plane, or the three channels that are interleaved in it.
static void resize_plane(const Resizer *resizer, const Pixels *from, int plane, uint8_t *to) {
    const Routines *routines = resizer->routines;
    Taps down = resizer->down, across = resizer->across;
    int padded_inputs = (int)round_up((size_t)resizer->width, STRIP);
    int padded_outputs = (int)round_up((size_t)across.outputs, STRIP);
    size_t stride = resizer->stride, next_pixel = (size_t)from->step * STRIP;
    for (int top = 0; top < down.outputs; top += STRIP) {
        Taps part = {down.firsts + top, down.weights + (size_t)top * down.count, down.count,
                     smaller(STRIP, down.outputs - top)};
        routines->blend_rows(from->planes[plane], from->stride, resizer->width, part, resizer->strip,
                             resizer->strip_stride);
        routines->transpose(resizer->strip, resizer->strip_stride, STRIP, padded_inputs, resizer->columns, STRIP);
        for (int channel = 0; channel < (from->step == 1 ? 1 : 3); channel++) {
            const uint8_t *first = resizer->columns + channel * STRIP;
            uint8_t *result = to + channel * resizer->plane_size;
            if (resizer->transpose) {
                routines->blend_rows(first, next_pixel, STRIP, across, result + top, stride);
            } else {
                routines->blend_rows(first, next_pixel, STRIP, across, resizer->blended, STRIP);
                routines->transpose(resizer->blended, STRIP, padded_outputs, STRIP, result + top * stride, stride);
            }
        }
    }
}

static bool prepare(Workspace *workspace, const Axis *down, const Axis *across, Resizer *resizer) {
    size_t inputs = round_up((size_t)resizer->width, STRIP), outputs = round_up((size_t)across->outputs, STRIP);
    resizer->strip_stride = inputs | STRIP;  // Rows a power of two apart would evict each other from the cache.
    uint8_t *taps = reserve(workspace, TAPS, (uint64_t)taps_size(down) + taps_size(across));
    resizer->strip = reserve(workspace, STRIPS, STRIP * (resizer->strip_stride + inputs + outputs));
    if (!taps || !resizer->strip) return false;
    resizer->columns = resizer->strip + STRIP * resizer->strip_stride;
    resizer->blended = resizer->columns + STRIP * inputs;
    resizer->down = make_taps(down, taps);
    resizer->across = make_taps(across, taps + taps_size(down));
    return true;
}

bool resize_picture(Workspace *workspace, const Job *job, const Decoded *decoded, Pixels *resized) {
    int height = job->target.height, width = job->target.width;
    if (height < 1 || width < 1 || height > MAX_SIDE || width > MAX_SIDE) return false;
    Box box = job->box;
    Extent rows = pixels_under(box.top, box.height, decoded->rows.first + decoded->rows.count);
    Extent columns = pixels_under(box.left, box.width, decoded->columns.first + decoded->columns.count);
    Axis down = {box.top, box.height, rows, job->transpose ? width : height, job->reverse_rows, job->bicubic};
    Axis across = {box.left, box.width, columns, job->transpose ? height : width, job->reverse_columns, job->bicubic};
    Pixels crop = decoded->pixels;
    int plane_count = crop.step == 1 ? crop.channels : 1;
    for (int n = 0; n < plane_count; n++)
        crop.planes[n] += (rows.first - decoded->rows.first) * crop.stride +
                          (size_t)(columns.first - decoded->columns.first) * crop.step;
    if (crop.step == 1 && !job->transpose && stays(&down) && stays(&across)) {
        *resized = crop;
        return true;
    }
    Resizer resizer = {workspace->routines, .transpose = job->transpose, .width = columns.count * crop.step};
    resizer.stride = round_up((size_t)width, STRIP) | STRIP;
    resizer.plane_size = resizer.stride * round_up((size_t)height, STRIP);
    uint8_t *planes = reserve(workspace, RESIZED, (uint64_t)crop.channels * resizer.plane_size);
    if (!planes || !prepare(workspace, &down, &across, &resizer)) return false;
    for (int n = 0; n < plane_count; n++) resize_plane(&resizer, &crop, n, planes + n * resizer.plane_size);
    *resized = (Pixels){.channels = crop.channels, .step = 1, .stride = resizer.stride};
    for (int n = 0; n < crop.channels; n++) resized->planes[n] = planes + n * resizer.plane_size;
    return true;
}
