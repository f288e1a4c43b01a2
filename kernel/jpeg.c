// Turns the blocks under a crop into planes of red, green and blue.
//
// Colour is converted before the resize, though there are more pixels then. Beside saturated edges it overshoots and is
// clipped, so the other order gives another picture: red text on white would be tens of levels away from libjpeg's.

#include "routines.h"

#define MAX_MCU_SIDE 16
#define RUN 8  // So many MCUs are read and then painted. It is even, because blocks are painted in pairs.

// What the inverse DCT to 8, 4 and 2 pixels leaves out of each frequency, along one axis.
static const double FACTORS_8[8] = {1, 1.387039845, 1.306562965, 1.175875602, 1, 0.785694958, 0.541196100, 0.275899379};
static const double FACTORS_4[8] = {1, 1.281457724, 0.923879533, 1.086367402, 0, 0.725887491, 0.382683432, 0.254897790};
static const double FACTORS_2[8] = {1, 0.906127446, 0, -0.318189645, 0, 0.212607524, 0, -0.180239956};

// One component's samples in the last two rows of MCUs, which take turns. That keeps them in the cache.
typedef struct {
    Scales scales;
    int side;        // A block gives side x side samples.
    int mcu_height;  // It is in samples, and is a power of two.
    uint8_t *samples;
    size_t stride;
} Canvas;

typedef struct {
    const Routines *routines;
    Frame frame;
    int height, width;             // This is the picture's size once it is reduced.
    bool half_rows, half_columns;  // They say where the colour has one sample to two pixels.
    Extent mcu_rows, mcu_columns;  // These are the MCUs that the crop needs.
    Extent rows, columns;          // These are the pixels that `planes` hold.
    Canvas canvases[3];
    uint16_t *sums;
    uint8_t *enlarged[2], *planes[3];
    size_t stride;
} Painter;

static uint8_t *canvas_row(const Canvas *canvas, int row) {
    return canvas->samples + (size_t)(row & (2 * canvas->mcu_height - 1)) * canvas->stride;
}

static void prepare_scales(Scales *scales, const uint8_t *quantisers, int side) {
    const double *factors = side == 8 ? FACTORS_8 : side == 4 ? FACTORS_4 : FACTORS_2;
    for (int n = 0; n < BLOCK; n++) {
        // Together these are 1/8, which a DCT in two dimensions needs, with DCT_BITS of fraction.
        double factor = factors[ZIGZAG[n] / 8] * factors[ZIGZAG[n] % 8] * (1 << 14);
        scales->quantisers[ZIGZAG[n]] = (int16_t)(quantisers[n] << (DCT_BITS - 2));
        scales->factors[ZIGZAG[n]] = (int16_t)(factor + (factor < 0 ? -0.5 : 0.5));
    }
}

static void paint_means(BlockRow row, const Scales *scales, uint8_t *to) {
    for (int n = 0; n < 2 * row.pairs; n++) {
        int dc = row.blocks[n / 2 * row.to_next_pair + n % 2 * row.to_partner] * scales->quantisers[0];
        to[n] = clamp_level((int16_t)((dc + (257 << DCT_BITS)) >> (DCT_BITS + 1)));
    }
}

// Paints MCUs of one row. A last block with no partner paints one more, into the padding of the plane.
static void paint_run(const Painter *painter, const int16_t *blocks, int row, int column, int count) {
    const Frame *frame = &painter->frame;
    size_t mcu_slots = (size_t)frame->mcu_blocks * BLOCK;
    for (int n = 0; n < frame->component_count; n++) {
        const Component *component = &frame->components[n];
        const Canvas *canvas = &painter->canvases[n];
        for (int y = 0; y < component->down; y++, blocks += component->across * BLOCK) {
            BlockRow block_row = component->across == 2 ? (BlockRow){blocks, BLOCK, mcu_slots, count}
                                                        : (BlockRow){blocks, mcu_slots, 2 * mcu_slots, (count + 1) / 2};
            uint8_t *to = canvas_row(canvas, row * canvas->mcu_height + y * canvas->side);
            to += column * component->across * canvas->side;
            if (canvas->side == 1) paint_means(block_row, &canvas->scales, to);
            else painter->routines->inverse_dct(block_row, &canvas->scales, canvas->side, to, canvas->stride);
        }
    }
}

// A colour's samples for one row of pixels.
static const uint8_t *colour_row(const Painter *painter, int colour, int y) {
    const Canvas *canvas = &painter->canvases[1 + colour];
    if (!painter->half_rows && !painter->half_columns) return canvas_row(canvas, y);
    int nearest = painter->half_rows ? y / 2 : y, next = nearest;
    if (painter->half_rows) next = larger(0, smaller(nearest + y % 2 * 2 - 1, (painter->height - 1) / 2));
    int count = divide_up(painter->columns.count, 1 + painter->half_columns);
    painter->routines->enlarge(canvas_row(canvas, nearest), canvas_row(canvas, next), count, painter->half_columns,
                               painter->sums, painter->enlarged[colour]);
    return painter->enlarged[colour];
}

static void finish_row(const Painter *painter, int y) {
    const uint8_t *luma = canvas_row(&painter->canvases[0], y);
    size_t start = (size_t)(y - painter->rows.first) * painter->stride;
    if (painter->frame.component_count == 1) {
        memcpy(painter->planes[0] + start, luma, (size_t)painter->columns.count);
        return;
    }
    const uint8_t *ycc[3] = {luma, colour_row(painter, 0, y), colour_row(painter, 1, y)};
    uint8_t *rgb[3] = {painter->planes[0] + start, painter->planes[1] + start, painter->planes[2] + start};
    painter->routines->ycc_to_rgb(ycc, rgb, (int)round_up((size_t)painter->columns.count, STRIP));
}

// Reads the whole scan, and not only up to the crop's end: whether a file is taken must not depend on its crop.
static bool paint_crop(const Painter *painter, Scan *scan) {
    const Routines *routines = painter->routines;
    const Frame *frame = &painter->frame;
    _Alignas(32) int16_t blocks[RUN * MAX_MCU_BLOCKS * BLOCK];
    int next_mcu = 0, y = painter->rows.first, end_row = painter->mcu_rows.first + painter->mcu_rows.count;
    for (int row = painter->mcu_rows.first; row < end_row; row++) {
        int first = row * frame->mcu_columns + painter->mcu_columns.first;
        if (!routines->skip_mcus(scan, first - next_mcu)) return false;
        for (int column = 0; column < painter->mcu_columns.count; column += RUN) {
            int count = smaller(RUN, painter->mcu_columns.count - column);
            memset(blocks, 0, sizeof *blocks * RUN * BLOCK * (size_t)frame->mcu_blocks);
            if (!routines->read_mcus(scan, count, blocks)) return false;
            paint_run(painter, blocks, row, column, count);
        }
        next_mcu = first + painter->mcu_columns.count;
        // With halved colour, the last row of pixels has to wait for the MCUs below it.
        int ready = (row + 1) * painter->canvases[0].mcu_height - (painter->half_rows && row + 1 < end_row);
        for (; y < smaller(ready, painter->rows.first + painter->rows.count); y++) finish_row(painter, y);
    }
    return routines->skip_mcus(scan, frame->mcu_rows * frame->mcu_columns - next_mcu) && pass_marker(scan) &&
           scan->position == scan->end;
}

// The MCUs along one axis that hold some pixels. Halved colour is interpolated, so it needs their neighbours too.
static Extent mcus_under(Extent pixels, int size, int mcu_side, bool halved) {
    int first = larger(0, pixels.first - halved) / mcu_side;
    int last = smaller(size - 1, pixels.first + pixels.count - 1 + halved) / mcu_side;
    return (Extent){first, last - first + 1};
}

static void plan_crop(Painter *painter, Box box, int reduction) {
    const Frame *frame = &painter->frame;
    const Component *luma = &frame->components[0], *last = &frame->components[frame->component_count - 1];
    bool half_rows = last->down < luma->down, half_columns = last->across < luma->across;
    // Colour that is halved both ways is reduced one step less instead, as libjpeg does it.
    bool less_reduced = half_rows && half_columns && reduction > 1;
    painter->half_rows = half_rows && !less_reduced;
    painter->half_columns = half_columns && !less_reduced;
    int side = 8 / reduction, mcu_width = side * luma->across;
    Extent columns = pixels_under(box.left, box.width, painter->width);
    painter->rows = pixels_under(box.top, box.height, painter->height);
    painter->mcu_rows = mcus_under(painter->rows, painter->height, side * luma->down, painter->half_rows);
    painter->mcu_columns = mcus_under(columns, painter->width, mcu_width, painter->half_columns);
    int left = painter->mcu_columns.first * mcu_width;
    painter->columns = (Extent){left, smaller(painter->mcu_columns.count * mcu_width, painter->width - left)};
    for (int n = 0; n < frame->component_count; n++) {
        Canvas *canvas = &painter->canvases[n];
        canvas->side = n && less_reduced ? 2 * side : side;
        canvas->mcu_height = canvas->side * frame->components[n].down;
        prepare_scales(&canvas->scales, frame->components[n].quantisers, canvas->side);
    }
}

static bool reserve_rows(Workspace *workspace, Painter *painter) {
    // Any row has room for the rest of its last MCU and one more block, and for whole vectors.
    size_t stride = painter->stride = (round_up((size_t)painter->columns.count, STRIP) + STRIP) | STRIP;
    size_t canvas_size = 2 * MAX_MCU_SIDE * stride, plane_size = (size_t)painter->rows.count * stride;
    uint8_t *rows = reserve(workspace, ROWS, 3 * canvas_size + (2 + sizeof *painter->sums) * stride);
    uint8_t *planes = reserve(workspace, PLANES, (uint64_t)painter->frame.component_count * plane_size);
    if (!rows || !planes) return false;
    for (int n = 0; n < painter->frame.component_count; n++) {
        painter->canvases[n].samples = rows + n * canvas_size;
        painter->canvases[n].stride = stride;
        painter->planes[n] = planes + n * plane_size;
    }
    painter->enlarged[0] = rows + 3 * canvas_size;
    painter->enlarged[1] = painter->enlarged[0] + stride;
    painter->sums = (uint16_t *)(painter->enlarged[1] + stride);
    return true;
}

bool decode_jpeg(Workspace *workspace, const Job *job, Decoded *decoded) {
    const JpegSource *source = &job->source.jpeg;
    Painter painter = {.routines = workspace->routines};
    int reduction = source->reduction;
    if (reduction != 1 && reduction != 2 && reduction != 4 && reduction != 8) return false;
    if (!read_frame(source->data, source->size, &painter.frame)) return false;
    painter.height = divide_up(painter.frame.height, reduction);
    painter.width = divide_up(painter.frame.width, reduction);
    if (!box_fits(job->box, painter.height, painter.width)) return false;
    plan_crop(&painter, job->box, reduction);
    Scan *scan = open_scan(workspace, &painter.frame);
    if (!scan || !reserve_rows(workspace, &painter)) return false;
    decoded->pixels = (Pixels){.channels = painter.frame.component_count, .step = 1, .stride = painter.stride};
    decoded->rows = painter.rows;
    decoded->columns = painter.columns;
    for (int n = 0; n < painter.frame.component_count; n++) decoded->pixels.planes[n] = painter.planes[n];
    return paint_crop(&painter, scan);
}
