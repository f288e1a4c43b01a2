// twins FILE...
//
// Runs each of the fastest routines against its plain twin on random input, and then the trials on each file. Prints
// the routines' name and hashes of all results, which must be the same on every processor.

#include "trials.h"

static uint64_t state = 1, hash;

// Both twins have written into copies of the same noise.
static void compare(uint8_t **results, size_t size) {
    CHECK(memcmp(results[0], results[1], size) == 0);
    hash = hash_of(hash, results[0], size);
    free(results[0]);
    free(results[1]);
}

static void start_alike(uint8_t **results, size_t size) {
    results[0] = noise(&state, size);
    results[1] = memcpy(malloc(size), results[0], size);
}

static int between(int least, int most) { return least + (int)draw(&state, (uint32_t)(most - least + 1)); }

static void try_inverse_dct(const Routines **twins) {
    int side = 2 << between(0, 2), pairs = between(1, 4), spacing = between(1, 3), quieter = between(0, 12);
    size_t count = 2 * (size_t)pairs * spacing * BLOCK, stride = (size_t)(2 * pairs * side + between(0, 5));
    int16_t *blocks = noise(&state, count * sizeof *blocks);
    Scales *scales = noise(&state, sizeof *scales);
    for (size_t n = 0; n < count; n++) blocks[n] >>= quieter;
    for (int n = 0; n < BLOCK; n++) scales->quantisers[n] >>= quieter;
    uint8_t *results[2];
    start_alike(results, side * stride);
    BlockRow row = {blocks, (size_t)spacing * BLOCK, 2 * (size_t)spacing * BLOCK, pairs};
    bool are_safe = twins[0]->inverse_dct(row, scales, side, results[0], stride);
    CHECK(twins[1]->inverse_dct(row, scales, side, results[1], stride) == are_safe);
    compare(results, side * stride);
    free(blocks);
    free(scales);
}

static void try_correct(const Routines **twins) {
    int count = between(1, 3), bit = between(0, 9);
    size_t size = (size_t)count * BLOCK * sizeof(int16_t);
    uint64_t *masks = noise(&state, 3 * sizeof *masks), *corrections = noise(&state, 3 * sizeof *corrections);
    uint8_t *results[2];
    start_alike(results, size);
    for (int n = 0; n < count; n++) {
        masks[n] >>= 1;
        corrections[n] &= ((uint64_t)1 << count_bits(masks[n])) - 1;
    }
    for (int twin = 0; twin < 2; twin++) {
        int16_t *coefficients = (int16_t *)results[twin];
        for (int n = 0; n < count * BLOCK; n++) coefficients[n] |= 1 << 10;  // Only non-zero ones are corrected.
        twins[twin]->correct((Blocks){coefficients, NULL, masks, corrections, count}, bit);
    }
    compare(results, size);
    free(masks);
    free(corrections);
}

static void try_blend_rows(const Routines **twins) {
    int width = between(1, 100), count = between(1, 9), outputs = between(1, 5), rows = count + between(0, 4);
    uint8_t *from = noise(&state, (size_t)rows * width), *results[2];
    int16_t *weights = noise(&state, ((size_t)outputs * count + 1) * sizeof *weights);
    int32_t firsts[5];
    for (int n = 0; n < outputs; n++) firsts[n] = between(0, rows - count);
    start_alike(results, (size_t)outputs * width);
    Taps taps = {firsts, weights, count, outputs};
    for (int n = 0; n < 2; n++) twins[n]->blend_rows(from, (size_t)width, width, taps, results[n], (size_t)width);
    compare(results, (size_t)outputs * width);
    free(from);
    free(weights);
}

static void try_transpose(const Routines **twins) {
    int rows = STRIP * between(1, 3), columns = STRIP * between(1, 3);
    size_t from_stride = (size_t)(columns + between(0, 5)), to_stride = (size_t)(rows + between(0, 5));
    uint8_t *from = noise(&state, rows * from_stride), *results[2];
    start_alike(results, columns * to_stride);
    for (int n = 0; n < 2; n++) twins[n]->transpose(from, from_stride, rows, columns, results[n], to_stride);
    CHECK(results[0][(columns - 1) * to_stride + 17] == from[17 * from_stride + columns - 1]);
    compare(results, columns * to_stride);
    free(from);
}

static void try_unfilter(const Routines **twins) {
    int pixel_size = between(1, 4), count = between(1, 40), lead = 2 * pixel_size * STRIP + 1;
    uint8_t filters[STRIP] = {FILTER_NONE}, *results[2];
    for (int row = 1; row < STRIP; row++) filters[row] = (uint8_t)between(FILTER_NONE, FILTER_PAETH);
    start_alike(results, (size_t)(lead + count * STRIP));
    for (int n = 0; n < 2; n++) twins[n]->unfilter(results[n] + lead, count, pixel_size, filters);
    compare(results, (size_t)(lead + count * STRIP));
}

static void try_enlarge(const Routines **twins) {
    int count = between(1, 100), widen = between(0, 1);
    size_t padded = round_up((size_t)count, STRIP / 2), size = padded << widen;
    uint8_t *nearest = noise(&state, padded), *next = noise(&state, padded), *results[2];
    uint16_t *sums = noise(&state, (padded + 2) * sizeof *sums);
    start_alike(results, size);
    for (int n = 0; n < 2; n++) twins[n]->enlarge(nearest, next, count, widen, sums, results[n]);
    compare(results, size);
    free(nearest);
    free(next);
    free(sums);
}

static void try_ycc_to_rgb(const Routines **twins) {
    int count = STRIP * between(1, 3);
    uint8_t *from = noise(&state, 3 * (size_t)count), *results[2];
    const uint8_t *ycc[3] = {from, from + count, from + 2 * count};
    start_alike(results, 3 * (size_t)count);
    for (int n = 0; n < 2; n++) {
        uint8_t *rgb[3] = {results[n], results[n] + count, results[n] + 2 * count};
        twins[n]->ycc_to_rgb(ycc, rgb, count);
    }
    compare(results, 3 * (size_t)count);
    free(from);
}

// The Huffman loops need a whole file, so the trials are what compares those.
static uint64_t try_file(const char *path) {
    static uint8_t buffer[1 << 20];
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t size = fread(buffer, 1, sizeof buffer, file);
    fclose(file);
    uint8_t *data = memcpy(malloc(size), buffer, size);
    uint64_t result = data[0] == 0xFF ? try_jpeg(data, size) : try_png(data, size);
    free(data);
    return result;
}

int main(int count, char **arguments) {
    const Routines *twins[2] = {&PLAIN_ROUTINES, fastest_routines()};
    for (int round = 0; round < 2000; round++) {
        try_inverse_dct(twins);
        try_correct(twins);
        try_blend_rows(twins);
        try_transpose(twins);
        try_unfilter(twins);
        try_enlarge(twins);
        try_ycc_to_rgb(twins);
    }
    printf("%s\n%llx\n", twins[1]->name, (unsigned long long)hash);
    for (int n = 1; n < count; n++) printf("%llx\n", (unsigned long long)try_file(arguments[n]));
    return 0;
}
