// loaders.storage._files: reads or examines many files in one call, without the GIL.
//
// Python gives up the GIL for every system call, and then queues to get it back. Nothing here reports an error: a
// file that fails gives None, and Python then tries it alone, with its retries and its messages.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "gather.h"
#include "system.h"

#define SMALL_FILE 4096  // A file of this size is read before Python's memory for it exists, and then copied.
#define MOST_OPEN 8      // Every worker may hold this many files open.

typedef struct {
    PyObject *name;  // This is the encoded path, or NULL for an empty one.
    Status status;
    bool is_good;
    Handle handle;  // It is NO_HANDLE unless a large file waits to be read.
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
    file->is_good = file->is_good && read_whole(file->handle, file->content, (size_t)file->status.size);
    close_file(file->handle);
    file->handle = NO_HANDLE;
}

// Reads the small files from `first` on, and opens the large ones. Returns where it stopped.
static Py_ssize_t open_some(Files *list, Py_ssize_t first, long long limit, char *small_files) {
    Py_ssize_t n = first;
    for (int waiting = 0; n < list->count && waiting < MOST_OPEN; n++) {
        File *file = turn_to(list, n);
        if (!file->name || (file->handle = open_file(PyBytes_AS_STRING(file->name))) == NO_HANDLE) continue;
        int64_t size = file->status.size = size_of_file(file->handle);
        file->is_good = size >= 0 && size <= limit;
        file->content = small_files + n * SMALL_FILE;
        if (file->is_good && size > SMALL_FILE) waiting++;
        else read_and_close(file);
    }
    return n;
}

static PyObject *read_listed(Files *list, long long limit, char *small_files) {
    PyObject *contents = list_of_none(list->count);
    for (Py_ssize_t first = 0, end; contents && first < list->count; first = end) {
        bool some_wait = false;
        PyThreadState *thread = PyEval_SaveThread();
        end = open_some(list, first, limit, small_files);
        PyEval_RestoreThread(thread);
        for (Py_ssize_t n = first; contents && n < end; n++) {
            File *file = &list->files[n];
            if (!file->is_good) continue;
            bool waits = file->handle != NO_HANDLE;
            put(&contents, n, PyBytes_FromStringAndSize(waits ? NULL : file->content, (Py_ssize_t)file->status.size));
            if (contents && waits) file->content = PyBytes_AS_STRING(PyList_GET_ITEM(contents, n)), some_wait = true;
        }
        if (!contents || !some_wait) continue;
        thread = PyEval_SaveThread();
        for (Py_ssize_t n = first; n < end; n++)
            if (list->files[n].handle != NO_HANDLE) read_and_close(turn_to(list, n));
        PyEval_RestoreThread(thread);
        for (Py_ssize_t n = first; contents && n < end; n++)
            if (!list->files[n].is_good) put(&contents, n, Py_BuildValue(""));
    }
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

static PyObject *stat_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *paths, *statuses = NULL;
    Files list = {0};
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &paths, &list.place)) return NULL;
    if (list_files(paths, &list)) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t n = 0; n < list.count; n++) {
            File *file = turn_to(&list, n);
            file->is_good = file->name && status_of(PyBytes_AS_STRING(file->name), &file->status);
        }
        PyEval_RestoreThread(thread);
        statuses = list_of_none(list.count);
    }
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
        is_whole[row] = record.length && gather_entry((Bytes){map->buf, (size_t)map->len}, record, parts, part_count, row);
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
                                {"stat", stat_files, METH_VARARGS, SEE_STUB},
                                {"gather", gather, METH_VARARGS, SEE_STUB},
                                {"checksum", checksum, METH_VARARGS, SEE_STUB},
                                {0}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_files", .m_size = -1, .m_methods = METHODS};

#ifdef __GNUC__
#pragma GCC visibility push(default)  // Python 3.8 does not mark this function as exported.
#endif
PyMODINIT_FUNC PyInit__files(void) { return PyModule_Create(&MODULE); }
