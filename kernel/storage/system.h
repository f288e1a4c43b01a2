// The system calls, from posix.c or windows.c. None says why it failed. A path is as os.fsencode gives it.

#ifndef SYSTEM_H
#define SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef intptr_t Handle;
#define NO_HANDLE ((Handle)-1)

// As loaders/storage/files.py has it. The times are in nanoseconds from 1970, and one that does not fit is a failure.
typedef struct {
    int64_t changed, modified, size;
    uint64_t inode;
} Status;

Handle open_file(const char *path);
int64_t size_of_file(Handle file);  // It is -1 for anything but a regular file.
bool read_whole(Handle file, char *to, size_t size);
void close_file(Handle file);
bool status_of(const char *path, Status *status);

// Call it before `run_guarded`, with the GIL. It must be called again if another handler of SIGBUS has been set.
void guard_maps(void);
// Returns `work(argument)`, or false if that read a memory map whose file has been cut or whose storage has failed.
bool run_guarded(bool (*work)(const void *), const void *argument);

#endif
