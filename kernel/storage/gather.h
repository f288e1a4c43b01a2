#ifndef GATHER_H
#define GATHER_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *data;
    size_t size;
} Bytes;

// As loaders/cache/records.py has it. A length of 0 means that there is no entry, and a salt of 0 version 1.
typedef struct {
    int64_t offset, length, checksum, height, width, salt;
} Record;

// Copies one entry into a row of each part, whose `size` is that of one row. Returns whether the entry was whole.
// Call `guard_maps` first.
int gather_entry(Bytes map, Record record, const Bytes *parts, size_t part_count, size_t row);

// The checksum of an entry that is made of whole words.
uint64_t sum_entry(Bytes entry, uint64_t salt);

#endif
