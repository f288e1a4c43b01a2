// The only place where the kernel allocates.

#include <stdlib.h>

#include "kernel.h"

// AddressSanitizer must see where each request ends, though the buffer may be larger from an earlier job.
#ifdef KERNEL_CHECKS_BOUNDS
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

#define CACHE_LINE 64

void *reserve(Workspace *workspace, BufferName name, uint64_t size) {
    Buffer *buffer = &workspace->buffers[name];
    if (size > SIZE_MAX / 2) return NULL;
    if (buffer->size < size + CACHE_LINE) {
        free(buffer->allocation);
        buffer->allocation = malloc((size_t)size + CACHE_LINE);
        buffer->size = buffer->allocation ? (size_t)size + CACHE_LINE : 0;
        if (!buffer->allocation) return NULL;
    }
    uint8_t *start = (uint8_t *)buffer->allocation + (0 - (uintptr_t)buffer->allocation) % CACHE_LINE;
    ASAN_POISON_MEMORY_REGION(buffer->allocation, buffer->size);
    ASAN_UNPOISON_MEMORY_REGION(start, (size_t)size);
    return start;
}

void release_workspace(Workspace *workspace) {
    for (int name = 0; name < BUFFER_COUNT; name++) free(workspace->buffers[name].allocation);
    *workspace = (Workspace){.routines = workspace->routines};
}
