// loaders.images._kernel: reads jobs from Python objects, and runs them without the GIL.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "routines.h"

enum { SOURCE, PALETTE, SHARES, LEVELS, TARGET, VALUES, VIEW_COUNT };
enum { DECODING, RESIZING, WRITING, STAGE_COUNT };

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

static bool read_jpeg(PyObject *fields, Task *task) {
    Py_buffer *view = &task->views[SOURCE];
    int reduction;
    if (!PyArg_ParseTuple(fields, "y*i", view, &reduction)) return false;
    task->job.kind = JPEG;
    task->job.source.jpeg = (JpegSource){view->buf, (size_t)view->len, reduction};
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

static bool read_target(PyObject *array, PyObject *values, Task *task) {
    Py_buffer *view = &task->views[TARGET], *table = &task->views[VALUES];
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0) return false;
    if (PyObject_GetBuffer(values, table, PyBUF_SIMPLE) < 0) return false;
    Py_ssize_t size = view->itemsize;
    if (!require(view->ndim == 3 && (view->shape[0] == 1 || view->shape[0] == 3) &&
                     (size == 1 || size == 2 || size == 4) && table->len == 256 * size,
                 "a target must be (1 or 3, height, width) items of 1, 2 or 4 bytes, with 256 values of that size"))
        return false;
    task->job.target = (Target){view->buf, side_of(view, 0), side_of(view, 1), side_of(view, 2), (int)size, table->buf};
    return true;
}

static bool read_task(PyObject *fields, Task *task) {
    PyObject *source, *tables, *target, *values;
    int rows, columns, transpose, bicubic;
    Job *job = &task->job;
    if (!PyArg_Parse(fields, "(O(dddd)(ppp)pOOO)", &source, &job->box.top, &job->box.left, &job->box.height,
                     &job->box.width, &rows, &columns, &transpose, &bicubic, &tables, &target, &values))
        return false;
    job->reverse_rows = rows, job->reverse_columns = columns, job->transpose = transpose, job->bicubic = bicubic;
    if (!read_profile(tables, task) || !read_target(target, values, task)) return false;
    if (!PyTuple_Check(source)) return read_pixels(source, task);
    return PyTuple_Size(source) == 2 ? read_jpeg(source, task) : read_png(source, task);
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
        task->taken = decode_picture(&workspace, &task->job, &decoded);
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

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *jobs, *result = NULL;
    int portable;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &jobs, &portable)) return NULL;
    Py_ssize_t count = PyTuple_Size(jobs), ready = 0;
    Task *tasks = PyMem_Calloc((size_t)count, sizeof *tasks);
    if (!tasks) return PyErr_NoMemory();
    while (ready < count && read_task(PyTuple_GetItem(jobs, ready), &tasks[ready])) ready++;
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
