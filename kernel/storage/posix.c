// system.h for Linux and macOS.

#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64
#include "system.h"

#ifndef _WIN32

#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_ctim st_ctimespec
#define st_mtim st_mtimespec
#endif

Handle open_file(const char *path) { return open(path, O_RDONLY | O_CLOEXEC); }
Handle handle_of(int descriptor) { return descriptor; }
void close_file(Handle file) { close((int)file); }

int64_t size_of_file(Handle file) {
    struct stat found;
    return fstat((int)file, &found) == 0 && S_ISREG(found.st_mode) ? found.st_size : -1;
}

bool read_at(Handle file, int64_t offset, char *to, size_t size) {
    ssize_t count;
    for (size_t done = 0; done < size; done += (size_t)count)
        if ((count = pread((int)file, to + done, size - done, (off_t)offset + (off_t)done)) <= 0) return false;
    return true;
}

static bool fits_nanoseconds(struct timespec time) { return llabs((long long)time.tv_sec) < INT64_MAX / 1000000000; }
static int64_t nanoseconds(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

bool status_of(const char *path, Status *status) {
    struct stat found;
    if (stat(path, &found) != 0 || !fits_nanoseconds(found.st_ctim) || !fits_nanoseconds(found.st_mtim)) return false;
    *status = (Status){nanoseconds(found.st_ctim), nanoseconds(found.st_mtim), found.st_size, found.st_ino};
    return true;
}

// A failed read of a map raises SIGBUS. While a thread is guarded, that only ends its work. At any other time the
// signal goes on to whoever had it before.
static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction earlier;

static void on_bus_error(int number) {
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &earlier, NULL);
    earlier = (struct sigaction){.sa_handler = SIG_DFL};  // That handler may well pass the signal back.
    raise(number);
}

void guard_maps(void) {
    struct sigaction ours = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, current;
    if (sigaction(SIGBUS, &ours, &current) == 0 && current.sa_handler != on_bus_error) earlier = current;
}

bool run_guarded(bool (*work)(const void *), const void *argument) {
    sigjmp_buf here;
    volatile bool result = false;
    if (!sigsetjmp(here, 0)) {
        escape = &here;
        result = work(argument);
    }
    escape = NULL;
    return result;
}

#endif
