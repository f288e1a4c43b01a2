// Turns the blocks under a crop into planes of brightness and colour, each at its own resolution.

#include "routines.h"

#define RUN 8  // So many MCUs are read and then painted. It is even, because blocks are painted in pairs.

// What the inverse DCT to 8, 4 and 2 pixels leaves out of each frequency, along one axis.
static const double FACTORS_8[8] = {1, 1.387039845, 1.306562965, 1.175875602, 1, 0.785694958, 0.541196100, 0.275899379};
static const double FACTORS_4[8] = {1, 1.281457724, 0.923879533, 1.086367402, 0, 0.725887491, 0.382683432, 0.254897790};
static const double FACTORS_2[8] = {1, 0.906127446, 0, -0.318189645, 0, 0.212607524, 0, -0.180239956};

typedef struct {
    Scales scales;
    int side;  // A block gives side x side samples.
    uint8_t *samples;
    size_t stride;
} Canvas;

typedef struct {
    const Routines *routines;
    Frame frame;
    Extent rows, columns;  // These are the MCUs that the crop needs.
    Canvas canvases[3];
} Painter;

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
            uint8_t *to = canvas->samples + canvas->side * ((row * component->down + y) * canvas->stride +
                                                            (size_t)column * component->across);
            if (canvas->side == 1) paint_means(block_row, &canvas->scales, to);
            else painter->routines->inverse_dct(block_row, &canvas->scales, canvas->side, to, canvas->stride);
        }
    }
}

// Reads the whole scan, and not only up to the crop's end: whether a file is taken must not depend on its crop.
static bool paint_crop(const Painter *painter, Scan *scan) {
    const Routines *routines = painter->routines;
    const Frame *frame = &painter->frame;
    _Alignas(32) int16_t blocks[RUN * MAX_MCU_BLOCKS * BLOCK];
    int next = 0;
    for (int row = 0; row < painter->rows.count; row++) {
        int first = (painter->rows.first + row) * frame->mcu_columns + painter->columns.first;
        if (!routines->skip_mcus(scan, first - next)) return false;
        for (int column = 0; column < painter->columns.count; column += RUN) {
            int count = smaller(RUN, painter->columns.count - column);
            memset(blocks, 0, sizeof *blocks * RUN * BLOCK * (size_t)frame->mcu_blocks);
            if (!routines->read_mcus(scan, count, blocks)) return false;
            paint_run(painter, blocks, row, column, count);
        }
        next = first + painter->columns.count;
    }
    return routines->skip_mcus(scan, frame->mcu_rows * frame->mcu_columns - next) && pass_marker(scan) &&
           scan->position == scan->end;
}

// The MCUs along one axis that hold the box. Halved colour is interpolated, so it needs one more sample at each end.
static Extent mcus_under(double start, double length, int size, int mcu_side, bool halved) {
    Extent pixels = pixels_under(start, length, size);
    int first = larger(0, pixels.first - halved) / mcu_side;
    int last = smaller(size - 1, pixels.first + pixels.count - 1 + halved) / mcu_side;
    return (Extent){first, last - first + 1, false};
}

// The samples of those MCUs, less any that only fill up the picture's last one.
static Extent samples_of(Extent mcus, int samples_in_mcu, int size, bool halved) {
    int first = mcus.first * samples_in_mcu;
    return (Extent){first, smaller(mcus.count * samples_in_mcu, divide_up(size, 1 + halved) - first), halved};
}

// Sizes every plane, and returns the bytes that they need together.
static uint64_t lay_out_planes(Painter *painter, Box box, int reduction, Decoded *decoded) {
    const Frame *frame = &painter->frame;
    const Component *luma = &frame->components[0], *last = &frame->components[frame->component_count - 1];
    int height = divide_up(frame->height, reduction), width = divide_up(frame->width, reduction), side = 8 / reduction;
    bool half_rows = last->down < luma->down, half_columns = last->across < luma->across;
    // Colour that is halved both ways is reduced one step less instead, as libjpeg does it.
    bool less_reduced = half_rows && half_columns && reduction > 1;
    if (less_reduced) half_rows = half_columns = false;
    painter->rows = mcus_under(box.top, box.height, height, side * luma->down, half_rows);
    painter->columns = mcus_under(box.left, box.width, width, side * luma->across, half_columns);
    uint64_t total = 0;
    for (int n = 0; n < frame->component_count; n++) {
        const Component *component = &frame->components[n];
        Canvas *canvas = &painter->canvases[n];
        canvas->side = n && less_reduced ? 2 * side : side;
        canvas->stride = round_up((size_t)(painter->columns.count * component->across + 1) * canvas->side, STRIP);
        prepare_scales(&canvas->scales, component->quantisers, canvas->side);
        Extent rows = samples_of(painter->rows, canvas->side * component->down, height, n && half_rows);
        Extent columns = samples_of(painter->columns, canvas->side * component->across, width, n && half_columns);
        decoded->planes[n] = (Plane){NULL, canvas->stride, 1, 1, rows, columns};
        total += (uint64_t)canvas->stride * round_up((size_t)rows.count, 16);
    }
    return total;
}

bool decode_jpeg(Workspace *workspace, const Job *job, Decoded *decoded) {
    const JpegSource *source = &job->source.jpeg;
    Painter painter = {.routines = workspace->routines};
    const Frame *frame = &painter.frame;
    int reduction = source->reduction;
    if (reduction != 1 && reduction != 2 && reduction != 4 && reduction != 8) return false;
    if (!read_frame(source->data, source->size, &painter.frame)) return false;
    if (!box_fits(job->box, divide_up(frame->height, reduction), divide_up(frame->width, reduction))) return false;
    decoded->plane_count = frame->component_count;
    decoded->is_ycc = frame->component_count == 3;
    uint8_t *memory = reserve(workspace, PLANES, lay_out_planes(&painter, job->box, reduction, decoded));
    if (!memory) return false;
    for (int n = 0; n < frame->component_count; n++) {
        Plane *plane = &decoded->planes[n];
        plane->data = painter.canvases[n].samples = memory;
        memory += plane->stride * round_up((size_t)plane->rows.count, 16);
    }
    Scan *scan = open_scan(workspace, frame);
    return scan && paint_crop(&painter, scan);
}
