// loaders._text: the inner loops for captions. loaders/_text.pyi describes each function.

#ifndef TEXT_H
#define TEXT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

PyObject *merge(PyObject *module, PyObject *arguments);
PyObject *encode_words(PyObject *module, PyObject *arguments);

#endif
