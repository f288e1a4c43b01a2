// The system calls, from posix.c or windows.c. None says why it failed. A path is as os.fsencode gives it.

#ifndef SYSTEM_H
#define SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef intptr_t Handle;
#define NO_HANDLE ((Handle) - 1)

// As loaders/storage/files.py has it. The times are in nanoseconds from 1970, and one that does not fit is a failure.
typedef struct {
    int64_t changed, modified, size;
    uint64_t inode;
} Status;

Handle open_file(const char *path);
Handle handle_of(int descriptor);   // It is NO_HANDLE where threads cannot share one of Python's open files.
int64_t size_of_file(Handle file);  // It is -1 for anything but a regular file.
bool read_at(Handle file, int64_t offset, char *to, size_t size);  // False unless it gets all of them.
void close_file(Handle file);
bool status_of(const char *path, Status *status);

// Call it before `run_guarded`, with the GIL. It must be called again if another handler of SIGBUS has been set.
void guard_maps(void);
// Returns `work(argument)`, or false if that read a memory map whose file has been cut or whose storage has failed.
bool run_guarded(bool (*work)(const void *), const void *argument);

#endif
