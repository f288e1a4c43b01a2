// Splits a caption file into lines. It takes only what is plain, and leaves all that is in doubt to Python.

#ifndef LINES_H
#define LINES_H

#include <stdbool.h>
#include <stddef.h>

#define MOST_LINES 16
#define MOST_WORDS 64

typedef struct {
    const char *start;
    size_t length;
} Line;

typedef struct {
    Line each[MOST_LINES];
    int count;
} Lines;

typedef struct {
    Line each[MOST_WORDS];  // None is empty.
    int count;
} Words;

// What makes Python look at a file, as loaders/sources/prose.py lists it.
typedef struct {
    Words starts, ends;
    size_t long_line;
} Cues;

// Finds the lines that are not blank, without the spaces around them. False unless all are printable ASCII.
bool find_lines(const char *text, size_t size, Lines *lines);
// Whether several lines show any sign of being parts of one text.
bool may_be_one_text(const Lines *lines, const Cues *cues);

#endif
