// One component of a JPEG on its way from blocks of coefficients to a sample for each pixel.

#ifndef CANVAS_H
#define CANVAS_H

#include "routines.h"

// It holds only the last two rows of MCUs, which take turns. That keeps them in the CPU's cache.
typedef struct {
    const Routines *routines;
    Scales scales;
    int side;          // A block gives side x side samples.
    int across, down;  // A sample covers so many pixels.
    bool is_smooth;    // Its samples are interpolated, and not just repeated.
    int last_row;      // This is the last one of the whole picture.
    int rows_held;     // It is a power of two.
    uint8_t *samples, *enlarged;
    size_t stride;
} Canvas;

// Sets all but its memory. The picture is decoded at 1 / `reduction` of its size.
void plan_canvas(const Routines *routines, const Frame *frame, int component, int reduction, Canvas *canvas);
// Paints blocks from a row and a column of blocks on. A last one with no partner paints one more, into the padding.
// False if the levels overflow, as only those of a mangled file do.
bool paint_blocks(const Canvas *canvas, BlockRow blocks, int row, int column);
// The samples for a row of so many pixels. `sums` has room for a row.
const uint8_t *pixel_row(const Canvas *canvas, int y, int pixels, uint16_t *sums);

#endif
