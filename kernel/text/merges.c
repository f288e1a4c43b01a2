// This is the inner loop of byte-pair encoding, for a word that the tokenizer has not seen yet.
//
// It looks pairs up in the tokenizer's own dict, so there is no second table to build or to hold.

#include "text.h"

#define MOST_SYMBOLS 64  // Each merge looks at all of them.
#define NO_RANK PY_SSIZE_T_MAX

// A symbol, and what it would become together with the next. Both references are borrowed.
typedef struct {
    PyObject *id, *merged;
    Py_ssize_t rank;
} Symbol;

// Finds the merge of a symbol and its neighbour. False at an error.
static bool look_up(PyObject *merges, Symbol *left) {
    PyObject *pair = PyTuple_Pack(2, left[0].id, left[1].id);
    PyObject *merge = pair ? PyDict_GetItemWithError(merges, pair) : NULL;
    Py_XDECREF(pair);
    left->rank = NO_RANK;
    if (!merge) return !PyErr_Occurred();
    if (!PyTuple_Check(merge) || PyTuple_GET_SIZE(merge) != 2 || !PyLong_CheckExact(PyTuple_GET_ITEM(merge, 1))) {
        PyErr_SetString(PyExc_TypeError, "a merge must be a rank and an id");
        return false;
    }
    left->rank = PyLong_AsSsize_t(PyTuple_GET_ITEM(merge, 0));
    left->merged = PyTuple_GET_ITEM(merge, 1);
    return !PyErr_Occurred();
}

// Returns the number of symbols that are left, or -1 at an error.
static Py_ssize_t merge_symbols(PyObject *merges, Symbol *symbols, Py_ssize_t count) {
    for (Py_ssize_t n = 0; n + 1 < count; n++)
        if (!look_up(merges, &symbols[n])) return -1;
    while (count > 1) {
        Py_ssize_t best = 0;
        for (Py_ssize_t n = 1; n + 1 < count; n++)
            if (symbols[n].rank < symbols[best].rank) best = n;
        if (symbols[best].rank == NO_RANK) break;
        symbols[best].id = symbols[best].merged;
        count--;
        memmove(&symbols[best + 1], &symbols[best + 2], (size_t)(count - best - 1) * sizeof *symbols);
        if (best > 0 && !look_up(merges, &symbols[best - 1])) return -1;
        if (best + 1 < count && !look_up(merges, &symbols[best])) return -1;
    }
    return count;
}

PyObject *merge(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ids, *merges;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &ids, &PyDict_Type, &merges)) return NULL;
    Symbol symbols[MOST_SYMBOLS];
    Py_ssize_t count = PyList_GET_SIZE(ids);
    if (count > MOST_SYMBOLS) Py_RETURN_NONE;
    for (Py_ssize_t n = 0; n < count; n++) {
        symbols[n].id = PyList_GET_ITEM(ids, n);
        if (!PyLong_CheckExact(symbols[n].id)) Py_RETURN_NONE;
    }
    count = merge_symbols(merges, symbols, count);
    PyObject *result = count < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t n = 0; result && n < count; n++) {
        Py_INCREF(symbols[n].id);
        PyList_SET_ITEM(result, n, symbols[n].id);
    }
    return result;
}
