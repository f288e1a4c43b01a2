// Reads a scan's bits.
//
// A stream is the scan without its stuffed zeros and its markers. Each restart interval comes after the offset of its
// own end, and before a run of ones. More ones follow the last stream. No Huffman code is all ones, so decoding always
// stops there, and needs no other check of its position.

#ifndef STREAM_H
#define STREAM_H

#include "jpeg.h"

typedef struct {
    const uint8_t *bytes;
    uint64_t position;      // It counts bits.
    uint64_t interval_end;  // It counts bytes.
    int restart_interval, mcus_to_restart;
} Stream;

// Opens a stream for each of the frame's scans, whose MCUs number `mcus`. False unless their markers are as expected.
bool open_streams(Workspace *workspace, const Frame *frame, const int *mcus, Stream *streams);
// Whether the position lies in the last byte of its interval.
bool is_at_end(const Stream *stream);
// Goes on to the next interval. False unless this one has been read to its end.
bool restart(Stream *stream);

typedef struct {
    uint64_t word;   // The next bits are at its top, and there are always enough of them for a look-up.
    uint64_t count;  // So many of them lie before `next`.
    const uint8_t *next;
} Bits;

// Raises the count to 56 or more. Compilers make one load of the eight bytes.
ALWAYS_INLINE void refill(Bits *bits) {
    const uint8_t *at = bits->next;
    uint64_t word = (uint64_t)at[0] << 56 | (uint64_t)at[1] << 48 | (uint64_t)at[2] << 40 | (uint64_t)at[3] << 32 |
                    (uint64_t)at[4] << 24 | (uint64_t)at[5] << 16 | (uint64_t)at[6] << 8 | at[7];
    bits->word |= word >> (bits->count & 63);
    bits->next += (bits->count ^ 63) >> 3;
    bits->count |= 56;
}

ALWAYS_INLINE void drop(Bits *bits, uint64_t count) {
    bits->word <<= count & 63;
    bits->count -= count;
}

ALWAYS_INLINE Bits bits_at(const Stream *stream, uint64_t position) {
    Bits bits = {0, 0, stream->bytes + (position >> 3)};
    refill(&bits);
    drop(&bits, position & 7);
    return bits;
}

ALWAYS_INLINE uint64_t position_of(const Stream *stream, Bits bits) {
    return 8 * (uint64_t)(bits.next - stream->bytes) - bits.count;
}

// Reads up to 56 bits that are no code. They do not stop at ones, so check `has_overrun` after each block.
ALWAYS_INLINE uint64_t take_bits(Bits *bits, uint64_t count) {
    refill(bits);
    uint64_t taken = bits->word >> 1 >> (63 - count);
    drop(bits, count);
    return taken;
}

ALWAYS_INLINE bool has_overrun(const Stream *stream, Bits bits) {
    return bits.next > stream->bytes + stream->interval_end + sizeof bits.word;
}

#endif
