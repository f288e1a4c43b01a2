// What the parts of the JPEG decoder share.
//
// A block is 8 x 8 coefficients of one component. An MCU is the blocks of all components that cover one patch of the
// picture. A scan is one Huffman-coded pass over the picture, row by row. A baseline file has one, which holds
// everything. Each of a progressive file's holds some bits of some coefficients.

#ifndef JPEG_H
#define JPEG_H

#include "kernel.h"

#define BLOCK 64
#define MAX_MCU_BLOCKS 10
#define MAX_SCANS 128  // Encoders write about ten. Each costs a pass over the picture, however short it is.

// A Huffman code as a file states it: how many codes have each length from 1 to 16, and their symbols in order.
typedef struct {
    const uint8_t *counts, *symbols;
    size_t symbol_count;
} CodeList;

typedef struct {
    int across, down;           // These count its blocks in an MCU.
    const uint8_t *quantisers;  // [BLOCK], in zigzag order.
} Component;

typedef struct {
    int component_count;
    struct {
        int number;  // This is its place in the frame.
        CodeList dc, ac;
    } components[3];
    int first, last;       // It holds this band of the zigzag order.
    int low_bit;           // It holds the bits from this one up, or just this one if it `refines`.
    bool refines;          // An earlier scan had the higher bits.
    int restart_interval;  // It is in MCUs, or 0 for none. In a scan of one component, an MCU is one block.
    const uint8_t *data, *file_end;
    int next_marker;  // This one must end the data.
} ScanHeader;

typedef struct {
    int height, width;
    int component_count;
    Component components[3];
    int most_across, most_down;  // They give an MCU's size in blocks of pixels.
    int mcu_rows, mcu_columns, mcu_blocks;
    bool is_progressive;
    int scan_count;
    ScanHeader scans[MAX_SCANS];
} Frame;

// False unless the file is a baseline or progressive JPEG whose every segment is as libjpeg expects it.
bool read_frame(const uint8_t *data, size_t size, Frame *frame);

#endif
