#include "canvas.h"

#include <math.h>

#define FARTHEST_LEVEL 511  // This is counted from grey. Beyond it, libjpeg's own paths overflow, and disagree.

// What the inverse DCT to 8, 4 and 2 pixels leaves out of each frequency, along one axis.
static const double FACTORS_8[8] = {1, 1.387039845, 1.306562965, 1.175875602, 1, 0.785694958, 0.541196100, 0.275899379};
static const double FACTORS_4[8] = {1, 1.281457724, 0.923879533, 1.086367402, 0, 0.725887491, 0.382683432, 0.254897790};
static const double FACTORS_2[8] = {1, 0.906127446, 0, -0.318189645, 0, 0.212607524, 0, -0.180239956};

static uint8_t *canvas_row(const Canvas *canvas, int row) {
    return canvas->samples + (size_t)(row & (canvas->rows_held - 1)) * canvas->stride;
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

void plan_canvas(const Routines *routines, const Frame *frame, int component, int reduction, Canvas *canvas) {
    const Component *own = &frame->components[component];
    canvas->routines = routines;
    canvas->side = 8 / reduction;
    canvas->across = frame->most_across / own->across;
    canvas->down = frame->most_down / own->down;
    // Samples that cover several pixels both ways are reduced less instead, as libjpeg does it.
    for (; canvas->side < 8 && canvas->across % 2 == 0 && canvas->down % 2 == 0; canvas->side *= 2) {
        canvas->across /= 2;
        canvas->down /= 2;
    }
    bool is_too_narrow = canvas->across == 2 && frame->width <= 4;
    canvas->is_smooth = larger(canvas->across, canvas->down) == 2 && !is_too_narrow;
    canvas->last_row = (divide_up(frame->height, reduction) - 1) / canvas->down;
    canvas->rows_held = 2 * canvas->side * (own->down == 3 ? 4 : own->down);
    prepare_scales(&canvas->scales, own->quantisers, canvas->side);
}

static const int16_t *block_in(BlockRow row, int n) {
    return row.blocks + n / 2 * row.to_next_pair + n % 2 * row.to_partner;
}

static bool paint_means(BlockRow row, const Scales *scales, uint8_t *to) {
    bool are_in_range = true;
    for (int n = 0; n < 2 * row.pairs; n++) {
        int level = (*block_in(row, n) * scales->quantisers[0] + (257 << DCT_BITS)) >> (DCT_BITS + 1);
        are_in_range &= level >= 128 - FARTHEST_LEVEL && level <= 128 + FARTHEST_LEVEL;
        to[n] = clamp_level((int16_t)level);
    }
    return are_in_range;
}

// The weight of a frequency at a pixel, in an orthonormal DCT.
static float basis(int frequency, int pixel) {
    static const float HALF_COSINES[9] = {0.5f,      0.490393f, 0.461940f, 0.415735f, 0.353553f,
                                          0.277785f, 0.191342f, 0.097545f, 0};
    int angle = frequency ? frequency * (2 * pixel + 1) % 32 : 4;  // It is in sixteenths of pi.
    if (angle > 16) angle = 32 - angle;
    return angle > 8 ? -HALF_COSINES[16 - angle] : HALF_COSINES[angle];
}

// Works out a block's levels with no risk of overflow. A real picture's may be harsh, but are never out of range.
static bool stays_in_range(const int16_t *block, const Scales *scales) {
    float weights[8][8], halfway[8][8] = {{0}}, levels[8][8] = {{0}};
    for (int k = 0; k < BLOCK; k++) weights[k / 8][k % 8] = basis(k / 8, k % 8);
    for (int k = 0; k < BLOCK; k++) {
        float coefficient = (float)(block[k] * scales->quantisers[k]);
        for (int x = 0; x < 8; x++) halfway[k / 8][x] += coefficient * weights[k % 8][x];
    }
    for (int k = 0; k < BLOCK; k++)
        for (int x = 0; x < 8; x++) levels[k % 8][x] += halfway[k / 8][x] * weights[k / 8][k % 8];
    for (int k = 0; k < BLOCK; k++)
        if (fabsf(levels[k / 8][k % 8]) > FARTHEST_LEVEL << (DCT_BITS - 2)) return false;
    return true;
}

bool paint_blocks(const Canvas *canvas, BlockRow blocks, int row, int column) {
    uint8_t *to = canvas_row(canvas, row * canvas->side) + column * canvas->side;
    if (canvas->side == 1) return paint_means(blocks, &canvas->scales, to);
    if (canvas->routines->inverse_dct(blocks, &canvas->scales, canvas->side, to, canvas->stride)) return true;
    for (int n = 0; n < 2 * blocks.pairs; n++) {
        const int16_t *block = block_in(blocks, n);
        if (!has_safe_sum(block, &canvas->scales) && !stays_in_range(block, &canvas->scales)) return false;
    }
    return true;
}

const uint8_t *pixel_row(const Canvas *canvas, int y, int pixels, uint16_t *sums) {
    int nearest = canvas->down == 1 ? y : y / canvas->down;
    const uint8_t *samples = canvas_row(canvas, nearest);
    if (canvas->is_smooth) {
        int next = canvas->down == 1 ? nearest : larger(0, smaller(nearest + y % 2 * 2 - 1, canvas->last_row));
        int count = canvas->across == 1 ? pixels : divide_up(pixels, 2);
        canvas->routines->enlarge(samples, canvas_row(canvas, next), count, canvas->across == 2, sums,
                                  canvas->enlarged);
        return canvas->enlarged;
    }
    if (canvas->across == 1) return samples;
    for (int offset = 0; offset < canvas->across; offset++)
        for (int x = offset, sample = 0; x < pixels; x += canvas->across) canvas->enlarged[x] = samples[sample++];
    return canvas->enlarged;
}
