// Reads a progressive JPEG one row of MCUs at a time.
//
// All of its scans are open at once, and each adds its part to the row in turn. So the coefficients of only one row are
// ever held, and they are still in the CPU's cache when they are painted.

#ifndef PROGRESSIVE_H
#define PROGRESSIVE_H

#include "routines.h"

typedef struct Progression Progression;

// NULL unless the markers in the scans are as the frame says.
Progression *open_progression(Workspace *workspace, const Frame *frame);
// Reads the next row. Only the MCUs in `wanted` get their coefficients, and the others are just checked.
bool read_progressive_row(Progression *progression, Extent wanted);
// The first block of a component in that row of MCUs, in its own row `y`. One more block may be read at the end.
const int16_t *first_block(const Progression *progression, int component, int y);
// Whether every scan has been read to its end.
bool has_ended(const Progression *progression);

#endif
