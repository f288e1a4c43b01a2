// Runs a source through the kernel with made-up crops and targets, and stops the program at any disagreement.

#include <stdio.h>
#include <stdlib.h>

#include "routines.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))

static inline uint32_t draw(uint64_t *state, uint32_t below) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33) % below;
}

static inline uint64_t hash_of(uint64_t hash, const void *data, size_t size) {
    for (size_t n = 0; n < size; n++) hash = (hash ^ ((const uint8_t *)data)[n]) * 1099511628211u;
    return hash;
}

// Exactly `size` random bytes, so that AddressSanitizer sees any step beyond them.
static inline void *noise(uint64_t *state, size_t size) {
    uint8_t *bytes = malloc(size);
    CHECK(bytes);
    for (size_t n = 0; n < size; n++) bytes[n] = (uint8_t)draw(state, 256);
    return bytes;
}

// Whole, or in eighths of a pixel, and often out to the picture's edges.
static inline void draw_span(uint64_t *state, int size, double *start, double *length) {
    uint32_t parts = draw(state, 2) ? 1 : 8, all = (uint32_t)size * parts;
    uint32_t first = draw(state, 3) ? draw(state, all) : 0;
    uint32_t count = draw(state, 3) ? 1 + draw(state, all - first) : all - first;
    *start = (double)first / parts, *length = (double)count / parts;
}

static inline int draw_side(uint64_t *state, double length) {
    return !draw(state, 3) && length >= 1 && length < 200 ? (int)length : 1 + (int)draw(state, 70);
}

static inline bool run_job(Workspace *workspace, const Job *job) {
    Decoded decoded;
    Pixels resized;
    return decode_picture(workspace, job, &decoded) && resize_picture(workspace, job, &decoded, &resized) &&
           write_picture(workspace, job, decoded.profile, &resized);
}

// The plain routines on a new workspace must agree with the fastest ones on a used one. Returns a hash of the pixels,
// or 0 if the job is declined.
static inline uint64_t try_job(Job job, int height, int width, uint64_t *state) {
    static Workspace used;
    static Profile profile;
    static void *values;
    if (!values) {
        uint64_t fixed = 1;
        used.routines = fastest_routines();
        profile.shares = noise(&fixed, 3 * 256 * 8);
        profile.levels = noise(&fixed, 1 << 16);
        values = noise(&fixed, 3 * 256 * 4);
    }
    draw_span(state, height, &job.box.top, &job.box.height);
    draw_span(state, width, &job.box.left, &job.box.width);
    uint32_t bits = draw(state, 1 << 8);
    job.reverse_rows = bits & 1, job.reverse_columns = bits & 2, job.transpose = bits & 4, job.bicubic = bits & 8;
    if (!(bits & 48)) job.profile = profile;
    job.target = (Target){.channels = bits & 192 ? 3 : 1, .item_size = 1 << draw(state, 3), .values = values};
    job.target.height = draw_side(state, job.box.height);
    job.target.width = draw_side(state, job.box.width);
    size_t size = (size_t)job.target.channels * job.target.height * job.target.width * job.target.item_size;
    Workspace fresh = {.routines = &PLAIN_ROUTINES};
    uint8_t *plain = job.target.data = memset(malloc(size), 0, size);
    bool taken = run_job(&fresh, &job);
    uint8_t *fast = job.target.data = memset(malloc(size), 0xFF, size);
    CHECK(run_job(&used, &job) == taken);
    CHECK(!taken || memcmp(plain, fast, size) == 0);
    uint64_t hash = taken ? hash_of(0, plain, size) | 1 : 0;
    release_workspace(&fresh);
    free(plain);
    free(fast);
    return hash;
}

// Returns 0 unless a JPEG is taken for one of two crops. Levels that overflow in only one may set the two apart.
static inline uint64_t try_jpeg(const uint8_t *data, size_t size) {
    Frame frame;
    if (!read_frame(data, size, &frame) || !frame.height || !frame.width) return 0;
    if ((uint64_t)frame.height * (uint64_t)frame.width > 1 << 24) return 0;  // The product has such a limit too.
    uint64_t state = hash_of(0, data, size), hashes[2];
    for (int n = 0; n < 2; n++) {
        int reduction = 1 << n * draw(&state, 4);
        Job job = {.kind = JPEG, .source.jpeg = {data, size, reduction}};
        int height = divide_up(frame.height, reduction), width = divide_up(frame.width, reduction);
        hashes[n] = try_job(job, height, width, &state);
    }
    return hashes[0] && hashes[1] ? hashes[0] * hashes[1] : hashes[0] | hashes[1];
}

// The input is a colour type, a width, a palette's length and then rows. They are also tried as decoded pixels.
static inline uint64_t try_png(const uint8_t *data, size_t size) {
    if (size < 4 || !data[1]) return 0;
    uint64_t state = hash_of(0, data, size);
    int type = data[0], width = data[1], colours = data[2] + 1;
    int channels = type == 2 ? 3 : type == 4 ? 2 : type == 6 ? 4 : 1;
    int height = larger(1, (int)(size - 3) / (1 + width * channels));
    uint8_t *palette = noise(&state, 4 * (size_t)colours);
    Job job = {.kind = PNG, .source.png = {data + 3, size - 3, height, width, type, palette, colours, {9, 99, 199}}};
    uint64_t hash = try_job(job, height, width, &state);
    free(palette);
    size_t pixel_bytes = (size_t)height * width * channels;
    if (channels < 3 || pixel_bytes > size) return hash;
    job = (Job){.kind = PIXELS, .source.pixels = {data + size - pixel_bytes, height, width, channels}};
    return hash * try_job(job, height, width, &state);
}
