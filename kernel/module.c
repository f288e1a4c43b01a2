// loaders.images._kernel: reads jobs from Python objects, and runs them without the GIL.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "routines.h"

enum { SOURCE, PALETTE, SHARES, LEVELS, TARGET, VIEW_COUNT };
enum { DECODING, RESIZING, WRITING, STAGE_COUNT };

// The columns of a job's numbers, and of a JPEG's header, as loaders/images/_kernel.pyi lists them.
enum { TOP, LEFT, HEIGHT, WIDTH, REVERSE_ROWS, REVERSE_COLUMNS, TRANSPOSE, BICUBIC, REDUCTION, NUMBER_COUNT };
enum { HEADER_COLUMNS = 7 };

// A job, with the buffers that must stay in place while it runs.
typedef struct {
    Job job;
    Py_buffer views[VIEW_COUNT];
    bool taken;
} Task;

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static int side_of(const Py_buffer *view, int axis) { return (int)Py_MIN(view->shape[axis], MAX_SIDE + 1); }

static bool read_pixels(PyObject *array, Task *task) {
    Py_buffer *view = &task->views[SOURCE];
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS) < 0) return false;
    if (!require(view->ndim == 3 && view->itemsize == 1 && (view->shape[2] == 3 || view->shape[2] == 4),
                 "pixels must be (height, width, 3 or 4) bytes"))
        return false;
    task->job.kind = PIXELS;
    task->job.source.pixels = (PixelSource){view->buf, side_of(view, 0), side_of(view, 1), side_of(view, 2)};
    return true;
}

static bool read_jpeg(PyObject *file, double reduction, Task *task) {
    Py_buffer *view = &task->views[SOURCE];
    if (PyObject_GetBuffer(file, view, PyBUF_SIMPLE) < 0) return false;
    task->job.kind = JPEG;
    task->job.source.jpeg =
        (JpegSource){view->buf, (size_t)view->len, reduction >= 1 && reduction <= 8 ? (int)reduction : 0};
    return true;
}

static bool read_png(PyObject *fields, Task *task) {
    Py_buffer *rows = &task->views[SOURCE], *palette = &task->views[PALETTE];
    PngSource *png = &task->job.source.png;
    if (!PyArg_ParseTuple(fields, "y*(ii)iy*(bbb)", rows, &png->height, &png->width, &png->colour_type, palette,
                          &png->background[0], &png->background[1], &png->background[2]))
        return false;
    task->job.kind = PNG;
    png->rows = rows->buf;
    png->size = (size_t)rows->len;
    png->palette = palette->buf;
    png->colours = (int)Py_MIN(palette->len / 4, 256);
    return true;
}

static bool read_profile(PyObject *tables, Task *task) {
    Py_buffer *shares = &task->views[SHARES], *levels = &task->views[LEVELS];
    if (tables == Py_None) return true;
    if (!PyArg_Parse(tables, "(y*y*)", shares, levels)) return false;
    task->job.profile = (Profile){shares->buf, levels->buf};
    return require(shares->len == 3 * 256 * 8 && (uintptr_t)shares->buf % 8 == 0 && levels->len == 1 << 16,
                   "a profile's tables have the wrong size");
}

static bool read_target(PyObject *array, const Py_buffer *table, Task *task) {
    Py_buffer *view = &task->views[TARGET];
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0) return false;
    Py_ssize_t size = view->itemsize;
    if (!require(view->ndim == 3 && (view->shape[0] == 1 || view->shape[0] == 3) &&
                     (size == 1 || size == 2 || size == 4) && table->len == 3 * 256 * size,
                 "a target must be (1 or 3, height, width) items of 1, 2 or 4 bytes, with 3 x 256 such values"))
        return false;
    task->job.target = (Target){view->buf, side_of(view, 0), side_of(view, 1), side_of(view, 2), (int)size, table->buf};
    return true;
}

// The arguments of one call, with an item in each for every job.
typedef struct {
    PyObject *sources, *profiles, *targets;
    Py_buffer numbers, values;
} Columns;

static bool read_task(const Columns *columns, Py_ssize_t n, Task *task) {
    PyObject *source = PyTuple_GET_ITEM(columns->sources, n);
    if (source == Py_None) return true;
    double numbers[NUMBER_COUNT];
    memcpy(numbers, (const char *)columns->numbers.buf + (size_t)n * sizeof numbers, sizeof numbers);
    task->taken = true;
    task->job = (Job){
        .box = {numbers[TOP], numbers[LEFT], numbers[HEIGHT], numbers[WIDTH]},
        .reverse_rows = numbers[REVERSE_ROWS] != 0,
        .reverse_columns = numbers[REVERSE_COLUMNS] != 0,
        .transpose = numbers[TRANSPOSE] != 0,
        .bicubic = numbers[BICUBIC] != 0,
    };
    if (!read_profile(PyTuple_GET_ITEM(columns->profiles, n), task)) return false;
    if (!read_target(PyTuple_GET_ITEM(columns->targets, n), &columns->values, task)) return false;
    if (PyBytes_Check(source)) return read_jpeg(source, numbers[REDUCTION], task);
    return PyTuple_Check(source) ? read_png(source, task) : read_pixels(source, task);
}

// The seconds since the last call with this `last`.
static double lap(double *last) {
    double before = *last;
    *last = clock_seconds();
    return *last - before;
}

static void run_tasks(const Routines *routines, Task *tasks, Py_ssize_t count, double *seconds) {
    Workspace workspace = {.routines = routines};
    double last = clock_seconds();
    for (Task *task = tasks; task < tasks + count; task++) {
        Decoded decoded;
        Pixels resized;
        if (task->taken) task->taken = decode_picture(&workspace, &task->job, &decoded);
        seconds[DECODING] += lap(&last);
        if (task->taken) task->taken = resize_picture(&workspace, &task->job, &decoded, &resized);
        seconds[RESIZING] += lap(&last);
        if (task->taken) task->taken = write_picture(&workspace, &task->job, decoded.profile, &resized);
        seconds[WRITING] += lap(&last);
    }
    release_workspace(&workspace);
}

static PyObject *report(const Task *tasks, Py_ssize_t count, const double *seconds) {
    PyObject *taken = PyList_New(count);
    for (Py_ssize_t n = 0; taken && n < count; n++) PyList_SetItem(taken, n, PyBool_FromLong(tasks[n].taken));
    return Py_BuildValue("N(ddd)", taken, seconds[DECODING], seconds[RESIZING], seconds[WRITING]);
}

static PyObject *render_columns(const Columns *columns, bool portable) {
    Py_ssize_t count = PyTuple_GET_SIZE(columns->sources), ready = 0;
    if (!require(PyTuple_GET_SIZE(columns->profiles) == count && PyTuple_GET_SIZE(columns->targets) == count &&
                     (size_t)columns->numbers.len == (size_t)count * NUMBER_COUNT * sizeof(double),
                 "each job needs a source, a row of numbers, a profile and a target"))
        return NULL;
    PyObject *result = NULL;
    Task *tasks = PyMem_Calloc((size_t)count, sizeof *tasks);
    if (!tasks) return PyErr_NoMemory();
    while (ready < count && read_task(columns, ready, &tasks[ready])) ready++;
    if (ready == count) {
        double seconds[STAGE_COUNT] = {0};
        PyThreadState *thread = PyEval_SaveThread();
        run_tasks(portable ? &PLAIN_ROUTINES : fastest_routines(), tasks, count, seconds);
        PyEval_RestoreThread(thread);
        result = report(tasks, count, seconds);
    }
    for (Py_ssize_t n = 0; n < count; n++)
        for (int view = 0; view < VIEW_COUNT; view++) PyBuffer_Release(&tasks[n].views[view]);
    PyMem_Free(tasks);
    return result;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Columns columns;
    int portable;
    if (!PyArg_ParseTuple(arguments, "O!y*O!O!y*p", &PyTuple_Type, &columns.sources, &columns.numbers, &PyTuple_Type,
                          &columns.profiles, &PyTuple_Type, &columns.targets, &columns.values, &portable))
        return NULL;
    PyObject *result = render_columns(&columns, portable);
    PyBuffer_Release(&columns.numbers);
    PyBuffer_Release(&columns.values);
    return result;
}

static PyObject *read_headers(PyObject *Py_UNUSED(module), PyObject *files) {
    if (!require(PyList_Check(files), "files must be a list")) return NULL;
    size_t row_size = HEADER_COLUMNS * sizeof(int64_t);
    PyObject *rows = PyBytes_FromStringAndSize(NULL, PyList_GET_SIZE(files) * (Py_ssize_t)row_size);
    for (Py_ssize_t n = 0; rows && n < PyList_GET_SIZE(files); n++) {
        PyObject *file = PyList_GET_ITEM(files, n);
        const uint8_t *data = PyBytes_Check(file) ? (const uint8_t *)PyBytes_AS_STRING(file) : NULL;
        size_t size = data ? (size_t)PyBytes_GET_SIZE(file) : 0;
        Shape shape;
        bool is_plain = measure_jpeg(data, size, &shape) && data[size - 2] == 0xFF && data[size - 1] == 0xD9 &&
                        (shape.components == 1 || shape.components == 3) && shape.profile_parts <= 1;
        int64_t row[HEADER_COLUMNS] = {
            shape.height,
            shape.width,
            is_plain ? (int64_t)shape.height * shape.width : 0,
            shape.orientation,
            shape.components,
            (int64_t)shape.profile_start,
            (int64_t)shape.profile_end,
        };
        memcpy(PyBytes_AS_STRING(rows) + (size_t)n * row_size, row, row_size);
    }
    return rows;
}

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *file) {
    Py_buffer view;
    Shape shape;
    if (PyObject_GetBuffer(file, &view, PyBUF_SIMPLE) < 0) return NULL;
    bool is_measured = measure_jpeg(view.buf, (size_t)view.len, &shape);
    PyBuffer_Release(&view);
    if (!is_measured) Py_RETURN_NONE;
    bool is_turned = shape.orientation >= 2 && shape.orientation <= 8;
    if (is_turned && shape.orientation >= 5) return Py_BuildValue("iiO", shape.width, shape.height, Py_True);
    return Py_BuildValue("iiO", shape.height, shape.width, is_turned ? Py_True : Py_False);
}

static PyMethodDef METHODS[] = {
    {"render", render, METH_VARARGS, "See loaders/images/_kernel.pyi."},
    {"read_headers", read_headers, METH_O, "See loaders/images/_kernel.pyi."},
    {"measure_jpeg", measure, METH_O, "See loaders/images/_kernel.pyi."},
    {0},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = METHODS};

#ifdef __GNUC__
#pragma GCC visibility push(default)  // Python 3.8 does not mark this function as exported.
#endif
PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddStringConstant(module, "ROUTINES", fastest_routines()->name) < 0) Py_CLEAR(module);
    return module;
}
