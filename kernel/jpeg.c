// Turns the blocks under a crop into planes of red, green and blue.
//
// Colour is converted before the resize, though there are more pixels then. Beside saturated edges it overshoots and is
// clipped, so the other order gives another picture: red text on white would be tens of levels away from libjpeg's.

#include "canvas.h"
#include "progressive.h"

#define RUN 8  // So many MCUs are read and then painted. It is even, because blocks are painted in pairs.

typedef struct {
    const Routines *routines;
    const Frame *frame;
    Scan *scan;                    // A baseline file has this,
    Progression *progression;      // and a progressive one has this.
    int height, width;             // This is the picture's size once it is reduced.
    int mcu_height;                // It counts pixels.
    bool blends_rows;              // A row of pixels needs the samples above or below it.
    Extent mcu_rows, mcu_columns;  // These are the MCUs that the crop needs.
    Extent rows, columns;          // These are the pixels that `planes` hold.
    Canvas canvases[3];
    uint16_t *sums;
    uint8_t *planes[3];
    size_t stride;
} Painter;

// Paints one row of a component's blocks in some MCUs, which lie `mcu_slots` apart.
static bool paint_across(const Canvas *canvas, const int16_t *blocks, size_t mcu_slots, int across, int row,
                         Extent mcus) {
    if (across == 1)
        return paint_blocks(canvas, (BlockRow){blocks, mcu_slots, 2 * mcu_slots, (mcus.count + 1) / 2}, row,
                            mcus.first);
    if (across == 2) return paint_blocks(canvas, (BlockRow){blocks, BLOCK, mcu_slots, mcus.count}, row, 2 * mcus.first);
    // Three or four blocks are the first pair and the last.
    for (int n = 0; n < 2 * mcus.count; n++) {
        int x = n % 2 * (across - 2);
        BlockRow pair = {blocks + (size_t)(n / 2) * mcu_slots + x * BLOCK, BLOCK, 0, 1};
        if (!paint_blocks(canvas, pair, row, (mcus.first + n / 2) * across + x)) return false;
    }
    return true;
}

// Paints some MCUs of a baseline file, whose blocks lie in the order of the scan.
static bool paint_run(const Painter *painter, const int16_t *blocks, int row, Extent mcus) {
    const Frame *frame = painter->frame;
    size_t mcu_slots = (size_t)frame->mcu_blocks * BLOCK;
    for (int n = 0; n < frame->component_count; n++) {
        Component own = frame->components[n];
        for (int y = 0; y < own.down; y++, blocks += own.across * BLOCK)
            if (!paint_across(&painter->canvases[n], blocks, mcu_slots, own.across, row * own.down + y, mcus))
                return false;
    }
    return true;
}

// Each of these two reads a row of MCUs, and paints the wanted ones.
static bool paint_baseline_row(const Painter *painter, int row, Extent wanted) {
    const Routines *routines = painter->routines;
    _Alignas(32) int16_t blocks[RUN * MAX_MCU_BLOCKS * BLOCK];
    if (!routines->skip_mcus(painter->scan, wanted.first)) return false;
    for (int column = 0; column < wanted.count; column += RUN) {
        int count = smaller(RUN, wanted.count - column);
        memset(blocks, 0, sizeof *blocks * BLOCK * (size_t)((count + count % 2) * painter->frame->mcu_blocks));
        if (!routines->read_mcus(painter->scan, count, blocks)) return false;
        if (!paint_run(painter, blocks, row, (Extent){column, count})) return false;
    }
    return routines->skip_mcus(painter->scan, painter->frame->mcu_columns - wanted.first - wanted.count);
}

static bool paint_progressive_row(const Painter *painter, int row, Extent wanted) {
    if (!read_progressive_row(painter->progression, wanted)) return false;
    for (int n = 0; n < painter->frame->component_count; n++) {
        const Component *component = &painter->frame->components[n];
        for (int y = 0; y < component->down; y++) {
            const int16_t *first = first_block(painter->progression, n, y) + wanted.first * component->across * BLOCK;
            BlockRow blocks = {first, BLOCK, 2 * BLOCK, divide_up(wanted.count * component->across, 2)};
            if (!paint_blocks(&painter->canvases[n], blocks, row * component->down + y, 0)) return false;
        }
    }
    return true;
}

static void finish_row(const Painter *painter, int y) {
    const uint8_t *ycc[3];
    uint8_t *rgb[3];
    int count = painter->columns.count;
    for (int n = 0; n < painter->frame->component_count; n++) {
        ycc[n] = pixel_row(&painter->canvases[n], y, count, painter->sums);
        rgb[n] = painter->planes[n] + (size_t)(y - painter->rows.first) * painter->stride;
    }
    if (painter->frame->component_count == 1) memcpy(rgb[0], ycc[0], (size_t)count);
    else painter->routines->ycc_to_rgb(ycc, rgb, (int)round_up((size_t)count, STRIP));
}

// Reads the whole file, and not only up to the crop's end: whether it is damaged must not depend on its crop.
static bool paint_crop(const Painter *painter) {
    int y = painter->rows.first, end_row = painter->mcu_rows.first + painter->mcu_rows.count;
    for (int row = 0; row < painter->frame->mcu_rows; row++) {
        bool is_wanted = row >= painter->mcu_rows.first && row < end_row;
        Extent wanted = is_wanted ? painter->mcu_columns : (Extent){0, 0};
        if (!(painter->scan ? paint_baseline_row : paint_progressive_row)(painter, row, wanted)) return false;
        // With halved colour, the last row of pixels has to wait for the MCUs below it.
        int ready = (row + 1) * painter->mcu_height - (painter->blends_rows && row + 1 < end_row);
        for (; is_wanted && y < smaller(ready, painter->rows.first + painter->rows.count); y++) finish_row(painter, y);
    }
    return painter->scan ? is_at_end(&painter->scan->stream) : has_ended(painter->progression);
}

// The MCUs along one axis that hold some pixels. Halved colour is interpolated, so it needs their neighbours too.
static Extent mcus_under(Extent pixels, int size, int mcu_side, bool halved) {
    int first = larger(0, pixels.first - halved) / mcu_side;
    int last = smaller(size - 1, pixels.first + pixels.count - 1 + halved) / mcu_side;
    return (Extent){first, last - first + 1};
}

static void plan_crop(Painter *painter, Box box, int reduction) {
    const Frame *frame = painter->frame;
    bool blends_columns = false;
    for (int n = 0; n < frame->component_count; n++) {
        Canvas *canvas = &painter->canvases[n];
        plan_canvas(painter->routines, frame, n, reduction, canvas);
        painter->blends_rows |= canvas->is_smooth && canvas->down == 2;
        blends_columns |= canvas->is_smooth && canvas->across == 2;
    }
    int mcu_width = 8 / reduction * frame->most_across;
    painter->mcu_height = 8 / reduction * frame->most_down;
    Extent columns = pixels_under(box.left, box.width, painter->width);
    painter->rows = pixels_under(box.top, box.height, painter->height);
    painter->mcu_rows = mcus_under(painter->rows, painter->height, painter->mcu_height, painter->blends_rows);
    painter->mcu_columns = mcus_under(columns, painter->width, mcu_width, blends_columns);
    int left = painter->mcu_columns.first * mcu_width;
    painter->columns = (Extent){left, smaller(painter->mcu_columns.count * mcu_width, painter->width - left)};
}

static bool reserve_rows(Workspace *workspace, Painter *painter) {
    // Any row has room for the rest of its last MCU and one more block, and for whole vectors.
    size_t stride = painter->stride = (round_up((size_t)painter->columns.count, STRIP) + STRIP) | STRIP;
    size_t plane_size = (size_t)painter->rows.count * stride, row_count = sizeof *painter->sums;
    for (int n = 0; n < painter->frame->component_count; n++) row_count += (size_t)painter->canvases[n].rows_held + 1;
    uint8_t *rows = reserve(workspace, ROWS, row_count * stride);
    uint8_t *planes = reserve(workspace, PLANES, (uint64_t)painter->frame->component_count * plane_size);
    if (!rows || !planes) return false;
    for (int n = 0; n < painter->frame->component_count; n++) {
        Canvas *canvas = &painter->canvases[n];
        canvas->stride = stride;
        canvas->enlarged = rows;
        canvas->samples = rows + stride;
        rows += ((size_t)canvas->rows_held + 1) * stride;
        painter->planes[n] = planes + n * plane_size;
    }
    painter->sums = (uint16_t *)rows;
    return true;
}

// Whether brightness is whole, and both colours are sampled alike at no less than half of it.
static bool has_usual_sampling(const Frame *frame) {
    const Component *brightness = frame->components, *last = &frame->components[frame->component_count - 1];
    if (brightness->across != frame->most_across || brightness->down != frame->most_down) return false;
    if (frame->component_count == 1) return true;
    if (last[-1].across != last->across || last[-1].down != last->down) return false;
    return 2 * last->across >= brightness->across && 2 * last->down >= brightness->down;
}

bool decode_jpeg(Workspace *workspace, const Job *job, Decoded *decoded) {
    const JpegSource *source = &job->source.jpeg;
    Frame frame;
    Painter painter = {.routines = workspace->routines, .frame = &frame};
    int reduction = source->reduction;
    if (reduction != 1 && reduction != 2 && reduction != 4 && reduction != 8) return false;
    if (!read_frame(source->data, source->size, &frame)) return false;
    if (reduction > 1 && !has_usual_sampling(&frame)) return false;  // Reducing others shows as a loss of colour.
    painter.height = divide_up(frame.height, reduction);
    painter.width = divide_up(frame.width, reduction);
    if (!box_fits(job->box, painter.height, painter.width)) return false;
    plan_crop(&painter, job->box, reduction);
    if (frame.is_progressive) painter.progression = open_progression(workspace, &frame);
    else painter.scan = open_scan(workspace, &frame);
    if (!(painter.scan || painter.progression) || !reserve_rows(workspace, &painter)) return false;
    decoded->pixels = (Pixels){.channels = frame.component_count, .step = 1, .stride = painter.stride};
    decoded->rows = painter.rows;
    decoded->columns = painter.columns;
    for (int n = 0; n < frame.component_count; n++) decoded->pixels.planes[n] = painter.planes[n];
    return paint_crop(&painter);
}
