#include "text.h"

#include "lines.h"

static PyObject *as_list(const Lines *lines) {
    PyObject *list = PyList_New(lines->count);
    for (int n = 0; list && n < lines->count; n++) {
        PyObject *line = PyUnicode_DecodeASCII(lines->each[n].start, (Py_ssize_t)lines->each[n].length, NULL);
        if (!line || PyList_SetItem(list, n, line) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *lines_or_none(PyObject *file, const Cues *cues) {
    Lines lines;
    if (!PyBytes_Check(file) || !find_lines(PyBytes_AS_STRING(file), (size_t)PyBytes_GET_SIZE(file), &lines))
        Py_RETURN_NONE;
    if (cues && may_be_one_text(&lines, cues)) Py_RETURN_NONE;
    return as_list(&lines);
}

static bool read_words(PyObject *tuple, Words *words) {
    for (words->count = 0; words->count < PyTuple_GET_SIZE(tuple); words->count++) {
        PyObject *word = PyTuple_GET_ITEM(tuple, words->count);
        if (words->count == MOST_WORDS || !PyBytes_Check(word) || !PyBytes_GET_SIZE(word)) {
            PyErr_SetString(PyExc_ValueError, "cues must be a few bytes objects that are not empty");
            return false;
        }
        words->each[words->count] = (Line){PyBytes_AS_STRING(word), (size_t)PyBytes_GET_SIZE(word)};
    }
    return true;
}

static PyObject *split_lines(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *files, *starts, *ends;
    Py_ssize_t long_line;
    int joins_prose;
    Cues cues;
    if (!PyArg_ParseTuple(arguments, "O!p(O!O!n)", &PyTuple_Type, &files, &joins_prose, &PyTuple_Type, &starts,
                          &PyTuple_Type, &ends, &long_line))
        return NULL;
    if (!read_words(starts, &cues.starts) || !read_words(ends, &cues.ends)) return NULL;
    cues.long_line = (size_t)long_line;
    PyObject *found = PyList_New(PyTuple_GET_SIZE(files));
    for (Py_ssize_t n = 0; found && n < PyTuple_GET_SIZE(files); n++) {
        PyObject *lines = lines_or_none(PyTuple_GET_ITEM(files, n), joins_prose ? &cues : NULL);
        if (!lines || PyList_SetItem(found, n, lines) < 0) Py_CLEAR(found);
    }
    return found;
}

static PyObject *take_rows(const Py_buffer *data, const Py_buffer *starts, PyObject *rows, const char *errors) {
    Py_ssize_t row_count = starts->len / (Py_ssize_t)sizeof(int64_t) - 1;
    PyObject *found = PyList_New(PyList_GET_SIZE(rows));
    for (Py_ssize_t n = 0; found && n < PyList_GET_SIZE(rows); n++) {
        Py_ssize_t row = PyLong_AsSsize_t(PyList_GET_ITEM(rows, n));
        int64_t span[2] = {0, 0};
        if (row >= 0 && row < row_count)
            memcpy(span, (const char *)starts->buf + (size_t)row * sizeof *span, sizeof span);
        PyObject *text = NULL;
        if (span[0] < 0 || span[1] <= span[0] || span[1] > data->len) PyErr_SetString(PyExc_IndexError, "no such row");
        else
            text = PyUnicode_DecodeUTF8((const char *)data->buf + span[0], (Py_ssize_t)(span[1] - span[0] - 1), errors);
        if (!text || PyList_SetItem(found, n, text) < 0) Py_CLEAR(found);
    }
    return found;
}

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data, starts;
    PyObject *rows;
    const char *errors;
    if (!PyArg_ParseTuple(arguments, "y*y*O!s", &data, &starts, &PyList_Type, &rows, &errors)) return NULL;
    PyObject *found = take_rows(&data, &starts, rows, errors);
    PyBuffer_Release(&data);
    PyBuffer_Release(&starts);
    return found;
}

#define SEE_STUB "See loaders/_text.pyi."
static PyMethodDef METHODS[] = {
    {"merge", merge, METH_VARARGS, SEE_STUB},
    {"encode_words", encode_words, METH_VARARGS, SEE_STUB},
    {"take", take, METH_VARARGS, SEE_STUB},
    {"split_lines", split_lines, METH_VARARGS, SEE_STUB},
    {0},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_text", .m_size = -1, .m_methods = METHODS};

#ifdef __GNUC__
#pragma GCC visibility push(default)  // Python 3.8 does not mark this function as exported.
#endif
PyMODINIT_FUNC PyInit__text(void) { return PyModule_Create(&MODULE); }
