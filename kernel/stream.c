// Turns scans into the plain streams of bits that stream.h describes.

#include "stream.h"

#include <string.h>

#define OFFSET_SIZE sizeof(uint64_t)
#define ONES 6      // No code and its value can span so many bytes.
#define PADDING 64  // This also covers a block's correction bits, and what is loaded ahead of them.
#define FIRST_RESTART_MARKER 0xD0

// Copies one interval without the zeros that follow its 0xFF bytes, and moves both places on. Returns the marker that
// ends it, or -1.
static int unstuff(const uint8_t **from, const uint8_t *file_end, uint8_t **to) {
    for (;;) {
        const uint8_t *special = memchr(*from, 0xFF, (size_t)(file_end - *from));
        if (!special || file_end - special < 2) return -1;
        memcpy(*to, *from, (size_t)(special - *from) + 1);
        *to += special - *from;
        *from = special + 2;
        if (special[1] != 0) return special[1];
        ++*to;
    }
}

// Returns the copy's end, or NULL unless the scan has just the expected restart markers, in their order.
static uint8_t *copy_scan(const ScanHeader *scan, int restarts, uint8_t *start) {
    const uint8_t *from = scan->data;
    uint8_t *to = start;
    for (int n = 0; n <= restarts; n++) {
        uint8_t *offset = to;
        to += OFFSET_SIZE;
        int expected = n == restarts ? scan->next_marker : FIRST_RESTART_MARKER + n % 8;
        if (unstuff(&from, scan->file_end, &to) != expected) return NULL;
        uint64_t end = (uint64_t)(to - start);
        memcpy(offset, &end, OFFSET_SIZE);
        memset(to, 0xFF, ONES);
        to += ONES;
    }
    return to;
}

static void enter_interval(Stream *stream, uint64_t start) {
    memcpy(&stream->interval_end, stream->bytes + start, OFFSET_SIZE);
    stream->position = 8 * (start + OFFSET_SIZE);
    stream->mcus_to_restart = stream->restart_interval;
}

static int restarts_in(const ScanHeader *scan, int mcus) {
    return scan->restart_interval ? (mcus - 1) / scan->restart_interval : 0;
}

bool open_streams(Workspace *workspace, const Frame *frame, const int *mcus, Stream *streams) {
    uint64_t size = (uint64_t)(frame->scans[0].file_end - frame->scans[0].data), intervals = 0;
    for (int n = 0; n < frame->scan_count; n++) intervals += 1 + (uint64_t)restarts_in(&frame->scans[n], mcus[n]);
    if (intervals > size / 2) return false;  // Each ends in a marker.
    uint8_t *to = reserve(workspace, STREAM, size + intervals * (OFFSET_SIZE + ONES) + PADDING);
    for (int n = 0; to && n < frame->scan_count; n++) {
        const ScanHeader *scan = &frame->scans[n];
        streams[n] =
            (Stream){.bytes = to, .restart_interval = scan->restart_interval ? scan->restart_interval : mcus[n]};
        if ((to = copy_scan(scan, restarts_in(scan, mcus[n]), to))) enter_interval(&streams[n], 0);
    }
    if (to) memset(to, 0xFF, PADDING);
    return to != NULL;
}

bool is_at_end(const Stream *stream) { return (stream->position + 7) >> 3 == stream->interval_end; }

bool restart(Stream *stream) {
    if (!is_at_end(stream)) return false;
    enter_interval(stream, stream->interval_end + ONES);
    return true;
}
