// The picture kernel: a file's bytes and a crop -> finished pixels. docs/kernel.md describes the method.
//
// A job passes through three stages: decode_picture, resize_picture and write_picture. None of them touches Python or
// any global state. The kernel takes only regular files: it declines all others, and never calls one damaged.

#ifndef KERNEL_H
#define KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "compiler.h"

#define MAX_SIDE 65500  // This is libjpeg's limit. It keeps the bytes of a row, and a count of blocks, within an int.

// A part of a picture, in pixels. It may be fractional.
typedef struct {
    double top, left, height, width;
} Box;

// A colour profile of three curves and a matrix, as loaders/images/colour.py builds it.
typedef struct {
    const uint64_t *shares;  // [3][256]: a channel's level -> its share of linear red, green and blue, 16 bits each.
    const uint8_t *levels;   // [65536]: linear light -> an sRGB level.
} Profile;

typedef struct {
    const uint8_t *data;
    size_t size;
    int reduction;  // The picture is decoded at 1, 1/2, 1/4 or 1/8 of its size.
} JpegSource;

typedef struct {
    const uint8_t *rows;  // These are inflated, but each still has its filter.
    size_t size;
    int height, width, colour_type;
    const uint8_t *palette;  // [colours][4], with alpha last.
    int colours;
    uint8_t background[3];
} PngSource;

// Contiguous pixels that a library has decoded: red, green and blue are the first three of every `step` bytes.
typedef struct {
    const uint8_t *data;
    int height, width, step;
} PixelSource;

// Contiguous (channels, height, width) items. A single channel is a mask, and takes the brightest of the three.
typedef struct {
    void *data;
    int channels, height, width;
    int item_size;       // It is 1, 2 or 4 bytes.
    const void *values;  // [3][256]: each channel's item for each level. Items of one byte are the levels themselves.
} Target;

typedef struct {
    enum { JPEG, PNG, PIXELS } kind;
    union {
        JpegSource jpeg;
        PngSource png;
        PixelSource pixels;
    } source;
    Box box;                                        // It lies in the picture as it is stored, after any reduction.
    bool reverse_rows, reverse_columns, transpose;  // The transpose comes last.
    bool bicubic;
    Profile profile;  // Its tables are NULL where the colours are sRGB already.
    Target target;
} Job;

// Whole pixels, or MCUs, along one axis.
typedef struct {
    int first, count;
} Extent;

// Grey, or red, green and blue. With a `step` of 1 each has its own plane, and otherwise all lie in the first.
typedef struct {
    const uint8_t *planes[3];
    int channels, step;
    size_t stride;
} Pixels;

// A part of the stored picture that covers the job's box.
typedef struct {
    Pixels pixels;
    Extent rows, columns;
    Profile profile;  // This is what is still to be applied.
} Decoded;

typedef struct {
    void *allocation;
    size_t size;
} Buffer;

typedef enum { STREAM, SCAN, PROGRESSION, PLANES, ROWS, TAPS, STRIPS, RESIZED, BUFFER_COUNT } BufferName;

// The memory that one thread reuses from job to job. Start it as zeros, apart from `routines`.
typedef struct {
    const struct Routines *routines;
    Buffer buffers[BUFFER_COUNT];
    bool has_tables[3];  // The SCAN buffer keeps each component's Huffman tables for the next JPEG.
} Workspace;

// The named buffer, on a cache line's edge, or NULL if there is no memory. It loses its content when it grows.
void *reserve(Workspace *workspace, BufferName name, uint64_t size);
void release_workspace(Workspace *workspace);

// Each is false if it declines the job, as it also does when there is no memory for it.
bool decode_picture(Workspace *workspace, const Job *job, Decoded *decoded);
// The result is upright, has the target's size, and has a plane for each channel.
bool resize_picture(Workspace *workspace, const Job *job, const Decoded *decoded, Pixels *resized);
bool write_picture(Workspace *workspace, const Job *job, Profile profile, const Pixels *resized);

bool decode_jpeg(Workspace *workspace, const Job *job, Decoded *decoded);
bool decode_png(Workspace *workspace, const Job *job, Decoded *decoded);

// What a JPEG's header says of its shape and its colours.
typedef struct {
    int height, width;     // These are as stored.
    uint32_t orientation;  // This is EXIF's value, or 0 for none.
    int components;
    int profile_parts;
    size_t profile_start, profile_end;  // These are the last part's places in the file.
} Shape;

// False unless the segments lead to a scan. It takes any kind of JPEG, and checks nothing else.
bool measure_jpeg(const uint8_t *data, size_t size, Shape *shape);

// Whether the box lies in a picture of this size. A scaled box may stick out by a rounding error.
bool box_fits(Box box, int height, int width);
// The whole pixels that a part of an axis touches.
Extent pixels_under(double start, double length, int size);
// Converts pixels to sRGB in place. `step` is the distance from one to the next in each channel.
void apply_profile(Profile profile, uint8_t *red, uint8_t *green, uint8_t *blue, size_t step, int count);

// The seconds since some fixed moment.
double clock_seconds(void);

static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline int larger(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int a, int b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t multiple) { return (a + multiple - 1) / multiple * multiple; }

#endif
