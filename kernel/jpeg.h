// What the parts of the JPEG decoder share.
//
// A block is 8 x 8 coefficients of one component. An MCU is the blocks of all components that cover one patch of the
// picture, and a scan is the Huffman-coded MCUs, row by row.

#ifndef JPEG_H
#define JPEG_H

#include "kernel.h"

#define BLOCK 64
#define MAX_MCU_BLOCKS 8

// A Huffman code as a file states it: how many codes have each length from 1 to 16, and their symbols in order.
typedef struct {
    const uint8_t *counts, *symbols;
    size_t symbol_count;
} CodeList;

typedef struct {
    int across, down;           // These count its blocks in an MCU.
    const uint8_t *quantisers;  // [BLOCK], in zigzag order.
    CodeList dc, ac;
} Component;

typedef struct {
    int height, width;
    int component_count;
    Component components[3];
    int mcu_rows, mcu_columns, mcu_blocks;
    int restart_interval;  // It is in MCUs, or 0 for none.
    const uint8_t *scan, *file_end;
} Frame;

// False unless the file is a baseline JPEG whose every segment is as libjpeg expects it.
bool read_frame(const uint8_t *data, size_t size, Frame *frame);

#endif
