// loaders.storage._files: reads or examines many files in one call, without the GIL.
//
// Python gives up the GIL for every system call, and then queues to get it back. Nothing here reports an error: a
// file that fails gives None, and Python then tries it alone, with its retries and its messages.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "gather.h"
#include "system.h"

#define SMALL_FILE 4096  // A file of this size is read before Python's memory for it exists, and then copied.
#define MOST_OPEN 8      // Every worker may hold this many files open while it waits for the GIL.

typedef struct {
    PyObject *name;  // This is the encoded path, or NULL for an empty one.
    Status status;
    bool is_good;
    bool waits;     // It is to be read once Python's memory for it exists.
    Handle handle;  // It is NO_HANDLE unless the file is open.
    char *content;
} File;

// The files of one call. `place` is shared with Python, which names that file if the call stalls.
typedef struct {
    File *files;
    Py_ssize_t count;
    Py_buffer place;
} Files;

static bool list_files(PyObject *paths, Files *list) {
    if (list->place.len != sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "place must hold one 64-bit number");
        return false;
    }
    if (!(list->files = PyMem_Calloc((size_t)PyList_GET_SIZE(paths), sizeof(File)))) return PyErr_NoMemory();
    while (list->count < PyList_GET_SIZE(paths)) {
        PyObject *path = PyList_GET_ITEM(paths, list->count);
        File *file = &list->files[list->count++];
        file->handle = NO_HANDLE;
        if (PyObject_IsTrue(path) && !PyUnicode_FSConverter(path, &file->name)) return false;
    }
    return true;
}

static void release_files(Files *list) {
    for (File *file = list->files; file < list->files + list->count; file++) {
        Py_XDECREF(file->name);
        if (file->handle != NO_HANDLE) close_file(file->handle);
    }
    PyMem_Free(list->files);
    PyBuffer_Release(&list->place);
}

static File *turn_to(Files *list, Py_ssize_t n) {
    *(volatile int64_t *)list->place.buf = n;
    return &list->files[n];
}

static PyObject *list_of_none(Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t n = 0; list && n < count; n++) PyList_SET_ITEM(list, n, Py_BuildValue(""));
    return list;
}

// Takes over `item`. If that is NULL, the list is dropped too.
static void put(PyObject **list, Py_ssize_t n, PyObject *item) {
    if (!item || PyList_SetItem(*list, n, item) < 0) Py_CLEAR(*list);
}

static void read_and_close(File *file) {
    file->is_good = file->is_good && read_at(file->handle, 0, file->content, (size_t)file->status.size);
    close_file(file->handle);
    file->handle = NO_HANDLE;
}

// Reads the small files, and finds the sizes of the others. The first few of those stay open.
static void measure_files(Files *list, long long limit, char *small_files) {
    int waiting = 0;
    for (Py_ssize_t n = 0; n < list->count; n++) {
        File *file = turn_to(list, n);
        if (!file->name) continue;
        if (waiting == MOST_OPEN) {
            file->waits = status_of(PyBytes_AS_STRING(file->name), &file->status) && file->status.size <= limit;
            file->is_good = file->waits;
            continue;
        }
        if ((file->handle = open_file(PyBytes_AS_STRING(file->name))) == NO_HANDLE) continue;
        int64_t size = file->status.size = size_of_file(file->handle);
        file->is_good = size >= 0 && size <= limit;
        file->waits = file->is_good && size > SMALL_FILE;
        file->content = small_files + n * SMALL_FILE;
        if (file->waits) waiting++;
        else read_and_close(file);
    }
}

static void read_waiting_files(Files *list) {
    for (Py_ssize_t n = 0; n < list->count; n++) {
        File *file = turn_to(list, n);
        if (!file->waits) continue;
        if (file->handle == NO_HANDLE) {
            file->handle = open_file(PyBytes_AS_STRING(file->name));
            file->is_good = file->handle != NO_HANDLE && size_of_file(file->handle) == file->status.size;
        }
        if (file->handle != NO_HANDLE) read_and_close(file);
    }
}

// Returns a list with bytes of each good file's size. Those of the files that wait have yet to be filled.
static PyObject *make_contents(Files *list) {
    PyObject *contents = list_of_none(list->count);
    for (Py_ssize_t n = 0; contents && n < list->count; n++) {
        File *file = &list->files[n];
        if (!file->is_good) continue;
        put(&contents, n, PyBytes_FromStringAndSize(file->waits ? NULL : file->content, (Py_ssize_t)file->status.size));
        if (contents) file->content = PyBytes_AS_STRING(PyList_GET_ITEM(contents, n));
    }
    return contents;
}

static PyObject *without_failures(const Files *list, PyObject *contents) {
    for (Py_ssize_t n = 0; contents && n < list->count; n++)
        if (!list->files[n].is_good) put(&contents, n, Py_BuildValue(""));
    return contents;
}

// It gives up the GIL at most twice, since a training loop may then keep it for milliseconds.
static PyObject *read_listed(Files *list, long long limit, char *small_files) {
    PyThreadState *thread = PyEval_SaveThread();
    measure_files(list, limit, small_files);
    PyEval_RestoreThread(thread);
    PyObject *contents = make_contents(list);
    bool some_wait = false;
    for (Py_ssize_t n = 0; n < list->count; n++) some_wait |= list->files[n].waits;
    if (!contents || !some_wait) return contents;
    thread = PyEval_SaveThread();
    read_waiting_files(list);
    PyEval_RestoreThread(thread);
    return without_failures(list, contents);
}

typedef struct {
    int64_t offset, length;
} Range;

// Neighbours in the list that have the same path share one opening of it.
static void read_each_range(Files *list, const Range *ranges, Handle shared) {
    const char *open_path = "";
    Handle own = NO_HANDLE;
    for (Py_ssize_t n = 0; n < list->count; n++) {
        File *file = turn_to(list, n);
        if (!file->is_good) continue;
        if (shared == NO_HANDLE && strcmp(open_path, PyBytes_AS_STRING(file->name)) != 0) {
            if (own != NO_HANDLE) close_file(own);
            own = open_file(open_path = PyBytes_AS_STRING(file->name));
        }
        Handle handle = shared == NO_HANDLE ? own : shared;
        file->is_good =
            handle != NO_HANDLE && read_at(handle, ranges[n].offset, file->content, (size_t)ranges[n].length);
    }
    if (own != NO_HANDLE) close_file(own);
}

static PyObject *read_listed_ranges(Files *list, const Range *ranges, int descriptor) {
    Handle shared = descriptor < 0 ? NO_HANDLE : handle_of(descriptor);
    for (Py_ssize_t n = 0; n < list->count; n++) {
        File *file = &list->files[n];
        file->status.size = ranges[n].length;
        file->is_good = file->name && ranges[n].length > 0 && (descriptor < 0 || shared != NO_HANDLE);
        file->waits = true;
    }
    PyObject *contents = make_contents(list);
    if (!contents) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    read_each_range(list, ranges, shared);
    PyEval_RestoreThread(thread);
    return without_failures(list, contents);
}

static PyObject *read_ranges(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *paths, *contents = NULL;
    Files list = {0};
    Py_buffer ranges;
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "O!y*iw*", &PyList_Type, &paths, &ranges, &descriptor, &list.place)) return NULL;
    if ((size_t)ranges.len != (size_t)PyList_GET_SIZE(paths) * sizeof(Range))
        PyErr_SetString(PyExc_ValueError, "ranges must hold two 64-bit numbers for each path");
    else if (list_files(paths, &list)) contents = read_listed_ranges(&list, ranges.buf, descriptor);
    release_files(&list);
    PyBuffer_Release(&ranges);
    return contents;
}

static PyObject *read_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *paths, *contents = NULL;
    Files list = {0};
    long long limit;
    if (!PyArg_ParseTuple(arguments, "O!Lw*", &PyList_Type, &paths, &limit, &list.place)) return NULL;
    if (list_files(paths, &list)) {
        char *small_files = PyMem_Malloc((size_t)list.count * SMALL_FILE);
        contents = small_files ? read_listed(&list, limit, small_files) : PyErr_NoMemory();
        PyMem_Free(small_files);
    }
    release_files(&list);
    return contents;
}

static bool examine_files(PyObject *paths, Files *list) {
    if (!list_files(paths, list)) return false;
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t n = 0; n < list->count; n++) {
        File *file = turn_to(list, n);
        file->is_good = file->name && status_of(PyBytes_AS_STRING(file->name), &file->status);
    }
    PyEval_RestoreThread(thread);
    return true;
}

static PyObject *stat_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *paths;
    Files list = {0};
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &paths, &list.place)) return NULL;
    PyObject *statuses = examine_files(paths, &list) ? list_of_none(list.count) : NULL;
    for (Py_ssize_t n = 0; statuses && n < list.count; n++) {
        Status *status = &list.files[n].status;
        if (list.files[n].is_good)
            put(&statuses, n,
                Py_BuildValue("LLLK", (long long)status->changed, (long long)status->modified, (long long)status->size,
                              (unsigned long long)status->inode));
    }
    release_files(&list);
    return statuses;
}

// It is never the 0 of a file that was not found.
static uint64_t stamp_of(const Status *status, int64_t settled) {
    uint64_t hash = 0,
             words[] = {(uint64_t)status->changed, (uint64_t)status->modified, (uint64_t)status->size, status->inode};
    for (int n = 0; n < 4; n++) {
        hash = (hash ^ words[n]) * UINT64_C(0x9E3779B97F4A7C15);
        hash ^= hash >> 32;
    }
    return hash << 2 | 2 | (status->changed <= settled);
}

static PyObject *stamp_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Files list = {0};
    PyObject *paths, *stamps = NULL;
    long long settled;
    if (!PyArg_ParseTuple(arguments, "O!Lw*", &PyList_Type, &paths, &settled, &list.place)) return NULL;
    if (examine_files(paths, &list))
        stamps = PyBytes_FromStringAndSize(NULL, list.count * (Py_ssize_t)sizeof(uint64_t));
    for (Py_ssize_t n = 0; stamps && n < list.count; n++) {
        uint64_t stamp = list.files[n].is_good ? stamp_of(&list.files[n].status, settled) : 0;
        memcpy(PyBytes_AS_STRING(stamps) + (size_t)n * sizeof stamp, &stamp, sizeof stamp);
    }
    release_files(&list);
    return stamps;
}

static PyObject *gather_rows(const Py_buffer *map, const Py_buffer *records, const Bytes *parts, size_t part_count) {
    size_t count = (size_t)records->len / sizeof(Record);
    PyObject *whole = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)count);
    if (!whole) return NULL;
    char *is_whole = PyBytes_AS_STRING(whole);
    guard_maps();
    PyThreadState *thread = PyEval_SaveThread();
    for (size_t row = 0; row < count; row++) {
        Record record;
        memcpy(&record, (char *)records->buf + row * sizeof record, sizeof record);
        is_whole[row] =
            record.length && gather_entry((Bytes){map->buf, (size_t)map->len}, record, parts, part_count, row);
    }
    PyEval_RestoreThread(thread);
    return whole;
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *targets, *whole = NULL;
    Py_buffer map, records;
    if (!PyArg_ParseTuple(arguments, "y*y*O!", &map, &records, &PyTuple_Type, &targets)) return NULL;
    size_t count = (size_t)records.len / sizeof(Record), part_count = (size_t)PyTuple_GET_SIZE(targets);
    Py_buffer *views = PyMem_Calloc(part_count, sizeof *views);
    Bytes *parts = PyMem_Calloc(part_count, sizeof *parts);
    if (!views || !parts) PyErr_NoMemory();
    for (size_t n = 0; count && !PyErr_Occurred() && n < part_count; n++)
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(targets, n), &views[n], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) == 0)
            parts[n] = (Bytes){views[n].buf, (size_t)views[n].len / count};
    if (!PyErr_Occurred()) whole = gather_rows(&map, &records, parts, part_count);
    for (size_t n = 0; views && n < part_count; n++) PyBuffer_Release(&views[n]);
    PyMem_Free(views);
    PyMem_Free(parts);
    PyBuffer_Release(&map);
    PyBuffer_Release(&records);
    return whole;
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer entry;
    long long salt;
    if (!PyArg_ParseTuple(arguments, "y*L", &entry, &salt)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t sum = sum_entry((Bytes){entry.buf, (size_t)entry.len}, (uint64_t)salt);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&entry);
    return PyLong_FromLongLong((long long)sum);
}

#define SEE_STUB "See loaders/storage/_files.pyi."
static PyMethodDef METHODS[] = {{"read", read_files, METH_VARARGS, SEE_STUB},
                                {"read_ranges", read_ranges, METH_VARARGS, SEE_STUB},
                                {"stat", stat_files, METH_VARARGS, SEE_STUB},
                                {"stamp", stamp_files, METH_VARARGS, SEE_STUB},
                                {"gather", gather, METH_VARARGS, SEE_STUB},
                                {"checksum", checksum, METH_VARARGS, SEE_STUB},
                                {0}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_files", .m_size = -1, .m_methods = METHODS};

#ifdef __GNUC__
#pragma GCC visibility push(default)  // Python 3.8 does not mark this function as exported.
#endif
PyMODINIT_FUNC PyInit__files(void) { return PyModule_Create(&MODULE); }
