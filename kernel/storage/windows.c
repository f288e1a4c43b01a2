// system.h for Windows.

#include "system.h"

#ifdef _WIN32

#include <windows.h>

#define LONGEST_PATH 2048                              // A longer one is left to Python.
#define TICKS_BEFORE_1970 INT64_C(116444736000000000)  // A tick is 100 ns, and they are counted from 1601.

static HANDLE open_for(DWORD access, DWORD flags, const char *path) {
    wchar_t wide[LONGEST_PATH];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH)) return INVALID_HANDLE_VALUE;
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    return CreateFileW(wide, access, sharing, NULL, OPEN_EXISTING, flags, NULL);
}

Handle open_file(const char *path) { return (Handle)open_for(GENERIC_READ, 0, path); }
void close_file(Handle file) { CloseHandle((HANDLE)file); }

int64_t size_of_file(Handle file) {
    LARGE_INTEGER size;
    return GetFileType((HANDLE)file) == FILE_TYPE_DISK && GetFileSizeEx((HANDLE)file, &size) ? size.QuadPart : -1;
}

Handle handle_of(int descriptor) {
    (void)descriptor;
    return NO_HANDLE;  // A read would move its position.
}

bool read_at(Handle file, int64_t offset, char *to, size_t size) {
    OVERLAPPED place = {0};
    DWORD count;
    place.Offset = (DWORD)offset;
    place.OffsetHigh = (DWORD)(offset >> 32);
    return !size || (size <= MAXDWORD && ReadFile((HANDLE)file, to, (DWORD)size, &count, &place) && count == size);
}

static bool to_nanoseconds(int64_t ticks, int64_t *time) {
    if (ticks < TICKS_BEFORE_1970 - INT64_MAX / 100 || ticks > TICKS_BEFORE_1970 + INT64_MAX / 100) return false;
    *time = (ticks - TICKS_BEFORE_1970) * 100;
    return true;
}

// The change time is that of `change_time` in loaders/system/windows.py.
bool status_of(const char *path, Status *status) {
    HANDLE file = open_for(FILE_READ_ATTRIBUTES, FILE_FLAG_BACKUP_SEMANTICS, path);
    if (file == INVALID_HANDLE_VALUE) return false;
    BY_HANDLE_FILE_INFORMATION found = {0};
    FILE_BASIC_INFO times = {0};
    bool is_known = GetFileInformationByHandle(file, &found) &&
                    GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times);
    CloseHandle(file);
    int64_t written = times.LastWriteTime.QuadPart, changed = times.ChangeTime.QuadPart;
    if (!changed) changed = max(times.CreationTime.QuadPart, written);
    status->size = (int64_t)found.nFileSizeHigh << 32 | found.nFileSizeLow;
    status->inode = (uint64_t)found.nFileIndexHigh << 32 | found.nFileIndexLow;
    return is_known && to_nanoseconds(changed, &status->changed) && to_nanoseconds(written, &status->modified);
}

void guard_maps(void) {}

// Windows lets nobody cut a mapped file, so only failed storage is left. MinGW has no way to catch that.
bool run_guarded(bool (*work)(const void *), const void *argument) {
#ifdef _MSC_VER
    __try {
        return work(argument);
    } __except (GetExceptionCode() == EXCEPTION_IN_PAGE_ERROR ? EXCEPTION_EXECUTE_HANDLER : EXCEPTION_CONTINUE_SEARCH) {
        return false;
    }
#else
    return work(argument);
#endif
}

#endif
